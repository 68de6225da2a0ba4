"""The launcher that forks fresh ranks for each run."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from harness.runtime import backends, limits, nodes, pickling
from harness.runtime.backends import choice
from harness.runtime.caller import Caller
from harness.runtime.file_watch import FileWatch
from harness.runtime.local import rank_coverage, server_pool, sources
from harness.runtime.local.processes import LocalRanks, ServerDied
from harness.runtime.messages import Job, Source
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome
from harness.runtime.rank import surroundings
from harness.runtime.supervisor import supervise
from harness.training.record import folder

# Slow to import and known to fork well, so they are preloaded whenever the caller uses them.
_WORTH_PRELOADING = ("pytest", "hypothesis", "composer")
_NEED_EMULATION = ("gpu_model", "shapes_only", "memory_snapshot")


class LocalLauncher:
    def __init__(self, makes_world: bool = True) -> None:
        self._makes_world = makes_world

    def place(self, options: Options) -> choice.Placement:
        limits.refuse_too_many(len(options.present), options.start_method)
        if options.debug_rank is not None and options.debug_rank >= options.world_size:
            raise ValueError(
                f"there is no rank {options.debug_rank} to debug in a world of {options.world_size}"
            )
        if options.world_size % options.nodes:
            raise ValueError(
                f"{options.world_size} ranks cannot be shared evenly among {options.nodes} nodes"
            )
        if options.nodes > 1 and options.backend == "nccl":
            raise ValueError('emulated nodes cannot have real GPUs: use backend="emulated"')
        wanted = "gloo" if options.nodes > 1 and options.backend == "auto" else options.backend
        placement = choice.place(wanted, options.world_size, options.share_gpu)
        if options.gpu_memory and options.backend == "auto" and placement.backend == "gloo":
            raise ValueError('gpu_memory needs GPUs, and this run would have none: use backend="emulated"')
        for name in _NEED_EMULATION if placement.backend != "emulated" else ():
            if getattr(options, name):
                raise ValueError(f'{name} needs emulated GPUs: use backend="emulated"')
        return placement

    def launch(self, body: Callable[[], Any], options: Options, backend: str, caller: Caller) -> RunOutcome:
        __tracebackhide__ = True
        job = Job(options, backend, *self.pack(body), rank_coverage.settings(), self._makes_world)
        if options.recording:
            folder.claim(options.recording.path)

        def attempt() -> RunOutcome:
            __tracebackhide__ = True
            with contextlib.closing(LocalRanks(FileWatch(machines, options))) as ranks:
                choose = functools.partial(self.server, options, caller)
                servers = server_pool.by_rank(len(options.present), options.start_method, choose)
                ranks.start(dict(zip(options.present, servers, strict=True)), job, environments)
                return supervise(ranks, options, backend, caller)

        gpus = options.world_size // options.nodes
        with (
            backends.named(backend).reserve(options.world_size) as devices,
            nodes.scratch_folder() as scratch,
        ):
            machines = nodes.Nodes(options, gpus, scratch, caller.tracing)
            by_node = [machines.environment(node) for node in range(options.nodes)]
            environments = [by_node[rank // gpus] | own for rank, own in enumerate(devices)]
            try:
                return attempt()
            except ServerDied as error:
                if not error.before_any_fork:
                    raise
                return attempt()  # it was already dying when we chose it

    def pack(self, body: Callable[[], Any]) -> tuple[bytes, dict[str, Source]]:
        pickled, mentioned = pickling.dumps_body(surroundings.carried(body))
        return pickled, sources.describe(mentioned)

    def server(self, options: Options, caller: Caller, pool: server_pool.Pool) -> server_pool.Server:
        return pool.for_ranks(options.start_method, preloads(options))


def preloads(options: Options) -> tuple[str, ...]:
    in_use = [name for name in _WORTH_PRELOADING if sys.modules.get(name)]
    own = () if options.backend == "auto" else backends.named(options.backend).preload
    wanted = [*own, *in_use, *options.preload]
    if "composer" in wanted:
        wanted.append("harness.composer.preload")
    if options.watch:
        wanted.append("harness.intercept.preinstall")
    return tuple(dict.fromkeys(wanted))
