"""The life of a local rank, from its fork to its last message."""

import contextlib
import faulthandler
import os
import pickle
import sys
from datetime import timedelta
from importlib import import_module
from typing import Any

import numpy.random
import torch
import torch.distributed as dist

from harness._torch import compat
from harness._torch.patches.distributed import fix_pipeline_greeting
from harness._util import timing
from harness.files import shim
from harness.hangs.rank.gate import TableGate
from harness.runtime import backends
from harness.runtime.local import rank_coverage, sources
from harness.runtime.local.wire import Channel, Outbox
from harness.runtime.messages import Job
from harness.runtime.rank import exiting, stacks
from harness.runtime.rank.agent import Agent

_UNSEEDED = torch.initial_seed()


def prepare() -> None:
    """Do in the fork server what every rank would otherwise repeat."""
    import_module("harness.training.rank.observer")
    fix_pipeline_greeting()
    compat.drop_what_a_new_world_drops()


def main(channel: Channel, job: Job, crash_log: int, listener: int, gate_table: int) -> None:
    rank, options = int(os.environ["RANK"]), job.options
    faulthandler.enable(crash_log)
    stacks.write_on_request(crash_log)
    _become_a_fresh_process(job)
    outbox = Outbox(channel)
    backends.named(job.backend).set_up(options, outbox.send)
    agent = Agent(rank, options, job.backend, outbox.send, TableGate(gate_table, options.world_size))
    answering = agent.answer_requests(channel, outbox)
    store, inherited = (
        _store(rank == options.present[0], listener),
        set(() if job.makes_world else sys.modules),
    )

    def body() -> Any:
        for module in options.preload:  # already there, unless this rank was spawned
            import_module(module)
        sources.adopt(job.sources)
        if job.makes_world:
            agent.make_world(dist.PrefixStore("harness", store))
        return pickle.loads(job.body)()

    with rank_coverage.measured(job.coverage):
        value = agent.run(body, wind_down=lambda: _exit_as_python_would(job, inherited))
    exiting.remove_temporary_files()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    agent.finish(value)
    answering.join()  # stay, with connections open, so that no peer is blamed for a broken one


def _become_a_fresh_process(job: Job) -> None:
    shim.configure()
    if shim.is_logging():
        shim.log_python_stacks()
    # Forks share the server's random state. That would hide ranks that initialise differently.
    if torch.initial_seed() == _UNSEEDED:
        torch.default_generator.seed()
    numpy.random.seed()
    threads = os.environ["OMP_NUM_THREADS"]
    if threads.isdecimal() and int(threads) > 1:
        torch.set_num_threads(int(threads))
    dist.set_debug_level_from_env()
    if job.options.debug_rank is None:
        sys.breakpointhook = _refuse_breakpoint
    elif job.options.debug_rank != int(os.environ["RANK"]):
        sys.breakpointhook = lambda *args, **kwargs: None


def _refuse_breakpoint(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("breakpoint() on a rank needs the terminal: pass --ranks-pdb=RANK, or debug_rank=RANK")


def _store(hosts: bool, listener: int) -> dist.Store:
    """The first rank hosts the store on a socket that is listening already, so nobody has to retry."""
    if not hosts:
        os.close(listener)
    return dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=hosts,
        timeout=timedelta(seconds=timing.STORE_TIMEOUT),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener if hosts else None,
        use_libuv=False,  # torch 2.7's libuv store cannot take over a socket
    )


def _exit_as_python_would(job: Job, inherited: set[str]) -> None:
    exiting.run_hooks()
    if not job.makes_world:
        exiting.finalise_script(inherited)
    exiting.flush_open_files()
