"""`harness.run`."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from harness.launch import backends, gpus, limits, measuring, pickling, servers, sources
from harness.launch.blame import Outcome
from harness.launch.fleet import LocalFleet, ServerDied
from harness.launch.messages import Job, Source
from harness.launch.options import Options, surroundings
from harness.launch.referee import supervise

_Value = TypeVar("_Value")

# Slow to import and known to fork well, so they are preloaded whenever the caller uses them.
_WORTH_PRELOADING = ("pytest", "hypothesis", "composer")


def run(
    function: Callable[..., _Value],
    /,
    *args: Any,
    world_size: int | None = None,
    timeout: float | None = None,
    lazy_groups: bool | None = None,
    watch: bool | None = None,
    schedule: int | None = None,
    trace: str | os.PathLike[str] | None = None,
    preload: Sequence[str] | None = None,
    backend: str | None = None,
    device_id: bool | None = None,
    share_gpu: bool | None = None,
    debug_rank: int | None = None,
    start_method: str | None = None,
) -> list[_Value]:
    """Call `function(*args)` on fresh ranks whose default group is made, and return the values by rank.

    A rank's exception is raised again here with its own type. The harness's verdicts are
    `RunError`s. Keywords belong to the harness: use `functools.partial` for the function's.
    Under pytest, the command line and the ini file can change the defaults given below.

    Args:
        world_size: How many ranks (2).
        timeout: Seconds until `RunTimeout` (120).
        lazy_groups: Make gloo block at a group's first use, as NCCL does (False).
        watch: Look for deadlocks and mismatches (True).
        schedule: The seed of delays to put before collectives (none).
        trace: A file to write a Chrome trace to.
        preload: Modules to import once in the fork server, rather than on every rank.
        backend: "auto", "gloo" or "nccl" ("auto").
        device_id: Bind the default group to its GPU, so that NCCL makes groups eagerly (False).
        share_gpu: Experimental. Let ranks share GPUs when there are too few (False).
        debug_rank: Give this rank the terminal, for pdb. The deadline is then off.
        start_method: "fork" (on Linux) or "spawn" (elsewhere).
    """
    __tracebackhide__ = True
    options = surroundings.defaults().but(
        world_size=world_size,
        timeout=timeout,
        lazy_groups=lazy_groups,
        watch=watch,
        schedule=schedule,
        trace=trace,
        preload=preload,
        backend=backend,
        device_id=device_id,
        share_gpu=share_gpu,
        debug_rank=debug_rank,
        start_method=start_method,
    )
    if not callable(function):
        raise TypeError(f"harness.run takes a function to run on each rank, not {function!r}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"calling {function.__name__} would not run its body: wrap it in a plain function")
    body = functools.partial(function, *args)
    if surroundings.in_place:
        return surroundings.in_place(body, options)
    try:
        pickled, mentioned = pickling.dumps_with_modules(body)
    except Exception as error:
        raise TypeError(f"{_unpicklable(args)} cannot be pickled to send to the ranks: {error}") from error
    return launch(pickled, options, sources.describe(mentioned)).results()


def _unpicklable(args: Sequence[object]) -> str:
    for position, argument in enumerate(args, 1):
        try:
            pickling.dumps(argument)
        except Exception:
            return f"argument {position}, a {type(argument).__name__},"
    return "the function, or something that it refers to,"


def preloads(options: Options) -> tuple[str, ...]:
    in_use = [name for name in _WORTH_PRELOADING if sys.modules.get(name)]
    return (*in_use, *options.preload, *["harness.watch.preinstall"] * options.watch)


def launch(
    body: bytes,
    options: Options,
    modules: dict[str, Source] | None = None,
    server: Callable[[], servers.Server] | None = None,
    makes_world: bool = True,
) -> Outcome:
    """Run a pickled function on local ranks."""
    __tracebackhide__ = True
    limits.refuse_too_many(options.world_size, options.start_method)
    if options.debug_rank is not None and options.debug_rank >= options.world_size:
        raise ValueError(f"there is no rank {options.debug_rank} to debug in a world of {options.world_size}")
    found = backends.Gpus() if options.backend == "gloo" else gpus.find()
    placement = backends.place(options.backend, options.world_size, found, options.share_gpu)
    surroundings.placed("fallback" if placement.fell_back else placement.backend)
    job = Job(options, placement.backend, body, modules or {}, measuring.settings(), makes_world)
    server = server or (lambda: servers.for_ranks(options.start_method, preloads(options)))
    with gpus.borrowed(found.usable, placement.gpus) as devices:
        try:
            outcome = _attempt(server(), job, devices)
        except ServerDied as error:
            if not error.before_any_fork:
                raise
            outcome = _attempt(server(), job, devices)  # it was already dying when we chose it
    if outcome.verdict:
        surroundings.reported(str(outcome.verdict))
    return outcome


def _attempt(server: servers.Server, job: Job, devices: list[str]) -> Outcome:
    __tracebackhide__ = True
    with contextlib.closing(LocalFleet()) as fleet:
        fleet.start(server, job, devices)
        return supervise(fleet, job.options, job.backend, surroundings.announce)
