"""What the supervisor, the fork server and the ranks say to each other, beside the watch's records."""

import signal
from enum import Enum
from typing import Any, NamedTuple

from harness.emulation.usage import Usage
from harness.runtime.options import Options

STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGIO)  # one that programs do not use


class Join(NamedTuple):
    """What a process of a command first says to the hub."""

    pid: int
    host: str
    world: str | None  # where the ranks of its default group meet
    rank: int
    size: int
    program: str
    claimed_rank: str | None  # by its launcher's variable
    restarts: int  # by an elastic launcher


class Seat(NamedTuple):
    job: str
    options: Options


class Start(NamedTuple):
    """The first thing that a new process reads: who to be."""

    environment: dict[str, str]
    folder: str
    path: list[str]
    argv: list[str]
    entry: str  # "module:function", called with the channel, `argument` and any extra descriptors
    argument: Any


class Ready(NamedTuple):
    problem: str | None = None  # why this server must not be forked


class Forked(NamedTuple):
    tag: int
    pid: int


class Exited(NamedTuple):
    tag: int
    code: int  # negative for a signal


class Source(NamedTuple):
    """Where the caller found a module."""

    file: str | None
    package_path: list[str] | None
    code: bytes | None = None  # marshalled, if pytest rewrote its assertions


class Job(NamedTuple):
    options: Options
    backend: str
    body: bytes  # a pickled function of no arguments
    sources: dict[str, Source]
    coverage: dict[str, Any] | None
    makes_world: bool  # False for a script, which calls init_process_group itself


class StateRequest(NamedTuple):
    flight_recorder: bool = False


class FlightRecord(NamedTuple):
    dump: dict[str, Any]


class EarlyEnd(Enum):
    """A failure that is no reason to stop the other ranks."""

    SKIPPED = "skipped"
    XFAILED = "xfailed"
    EXITED = "called pytest.exit"


class Failed(NamedTuple):
    time: float
    summary: str  # one line
    text: str  # the whole traceback
    payload: bytes | None = None  # the pickled exception, or pytest's report
    early_end: EarlyEnd | None = None
    knock_on: bool = False  # it looks like the result of another rank's end
    wants_gpu: bool = False  # it looks like the lack of CUDA or NCCL


class Broke(NamedTuple):
    """A part of the harness failed on a rank, so the run must not pass."""

    report: str


class Unhandled(NamedTuple):
    """An exception that Python only prints: one that ended a thread, or was raised in a finaliser."""

    in_thread: bool
    text: str


class Died(NamedTuple):
    time: float
    how: str
    stack: list[str]


class Stepped(NamedTuple):
    """Sent only in a crash test."""

    steps: int
    libraries: tuple[str, ...]  # at the first step: the installed modules that the rank has imported


class Done(NamedTuple):
    value: bytes | None  # pickled; None after a failure
    peak_memory: Usage | None = None
    made_a_group: bool = True
