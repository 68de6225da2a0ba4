"""In a process of a command: gives it emulated GPUs, and an agent in whichever job it is part of.

A process is first a job by itself. Each default group that it makes then moves it to that group's job.
"""

import contextlib
import faulthandler
import functools
import inspect
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness._torch import c10d
from harness._torch.patches import distributed as patches
from harness._torch.without_import import flight_recorder_on
from harness.files import shim
from harness.hangs.rank.gate import TableGate
from harness.intercept import groups, tap
from harness.runtime import backends, nodes
from harness.runtime.command import FOLDER, exits
from harness.runtime.local.wire import Channel, Outbox
from harness.runtime.messages import Done, Join, Seat, StateRequest
from harness.runtime.rank import stacks
from harness.runtime.rank.agent import Agent

_FOLDER = Path(os.environ.get(FOLDER, ""))
_MOST_DESCRIPTORS = 250  # in one message


class _Membership:
    """A connection to the hub, which stands for one rank of one job."""

    def __init__(self, world: str | None = None, rank: int = 0, size: int = 1) -> None:
        self.channel = Channel(socket.socket(socket.AF_UNIX))
        self.channel.socket.settimeout(None)
        self.channel.socket.connect(str(_FOLDER / "socket"))
        host, claimed = os.environ.get(shim.HOST, ""), os.environ.get("RANK")
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        self.channel.send([Join(os.getpid(), host, world, rank, size, _command_line(), claimed, restarts)])
        self.seat: Seat = self.channel.receive()
        self.outbox = Outbox(self.channel)
        self.store_port: int | None = None


_membership: _Membership | None = None
_agent: Agent | None = None


def start() -> None:
    global _membership, _agent
    backend = backends.named("emulated")
    backend.refuse(1, share_gpu=False)  # this Python's torch may not be the hub's
    os.environ.update(flight_recorder_on())
    _membership = _Membership()
    if (claimed := os.environ.get("RANK", "")).isdecimal() and _membership.seat.options.only_ranks:
        _end_unless_present(int(claimed), _membership)
    if shim.is_logging():
        shim.log_python_stacks()
    _leave_stacks()
    backend.set_up(_membership.seat.options, _send)
    _agent = Agent(0, _membership.seat.options, backend.name, _send, None)
    patches.wrap_init_process_group(_watching)
    os.register_at_fork(after_in_child=_forget)
    exits.call_at_any_exit(functools.partial(_leave, exits=True))


def _end_unless_present(rank: int, member: _Membership) -> None:
    if rank not in member.seat.options.present:
        member.channel.send([Done(None)])
        os._exit(0)


def _command_line() -> str:
    words = sys.argv[:1] if sys.argv[:1] not in (["-c"], ["-m"], [""]) else sys.orig_argv[:3]
    return " ".join(Path(word).name for word in words)[:80]


def _leave_stacks() -> None:
    """Where the hub finds them, after a crash or when it asks."""
    file = os.open(_FOLDER / f"stack-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    stacks.write_on_request(file)
    if not faulthandler.is_enabled():
        faulthandler.enable(file)


def _send(message: object) -> None:
    global _membership
    with contextlib.suppress(OSError, EOFError):  # the hub has gone, and the keeper is about to end us
        _membership = _membership or _Membership()
        _membership.outbox.send(message)


def _forget() -> None:
    """A fork does not speak for its parent. It dials if it has something to say."""
    global _membership
    if _membership:
        _membership.channel.socket.close()
    _membership = None


def _watching(real: Any) -> Any:
    @functools.wraps(real)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        os.environ.update(nodes.LOOPBACK)  # a launch script may name the cluster's interfaces
        _see_worlds()
        return real(*args, **kwargs)

    return init_process_group


@functools.cache
def _see_worlds() -> None:
    """Not before it is needed, as the tap takes seconds to import, and launchers import torch too."""

    def joining(real: Any) -> Any:
        @functools.wraps(real)
        def create(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(real).bind(*args, **kwargs).arguments
            if not given["global_ranks_in_group"] and "fake" not in str(given["backend"]):
                _join(c10d.root_of(given["store"]), given["group_rank"], given["group_size"])
            return real(*args, **kwargs)

        return create

    tap.install()
    patches.NEW_GROUP.wrap(joining)


def _join(store: Any, rank: int, size: int) -> None:
    global _membership, _agent
    _leave(None, exits=False)
    port = getattr(store, "port", None)
    place = port or getattr(store, "path", None) or (os.getpid() if size == 1 else os.getppid())
    _membership = member = _Membership(f"{place} {size}", rank, size)
    member.store_port = port
    _leave_stacks()
    groups.start_counting()
    with (_FOLDER / f"gate-{member.seat.job}").open("a+b") as table:
        gate = TableGate(table.fileno(), size)
    _agent = Agent(rank, member.seat.options, "emulated", _send, gate, member.seat.job)
    _agent.made_a_group = True
    _agent.answer_requests(member.channel, member.outbox)


def _leave(error: BaseException | None, exits: bool) -> None:
    global _membership, _agent
    member, agent = _membership, _agent

    def outcome() -> None:
        if error:
            raise error

    if member and agent and agent.pid == os.getpid():
        agent.finish(agent.run(outcome)) if exits or agent.made_a_group else _send(Done(None))
        agent.answer(StateRequest())  # the hub gives this for it from now on
        with contextlib.suppress(OSError):
            if exits and agent.made_a_group and not error:
                _hand_over_connections(member)
            member.channel.socket.shutdown(socket.SHUT_RD if exits else socket.SHUT_RDWR)
    if agent:
        agent.withdraw()
    _agent = None


def _hand_over_connections(member: _Membership) -> None:
    """A peer that still waits for this rank must hang, as on NCCL, and not fail on a closed connection."""
    held = list(_connections(member.store_port))
    for start in range(0, len(held), _MOST_DESCRIPTORS):
        member.channel.send([], held[start : start + _MOST_DESCRIPTORS])


def _connections(store_port: int | None) -> Iterator[int]:
    for number in (int(path.name) for path in Path("/dev/fd").iterdir()):
        with contextlib.suppress(OSError):
            found = socket.socket(fileno=number)
            try:
                is_tcp = found.family in (socket.AF_INET, socket.AF_INET6)
                if is_tcp and store_port not in (found.getsockname()[1], found.getpeername()[1]):
                    yield number
            finally:
                found.detach()
