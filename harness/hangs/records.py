"""What ranks tell the watch. Plain data, so that verdicts can be pure functions of it."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from harness._util.calls import Splits, Terms
from harness._util.frames import Site

Slot = tuple[str, int]  # a lane, and a position in it

MAKE_GROUP = "new_group"


class Call(NamedTuple):
    """One rank's side of one operation.

    A lane is a sequence that its members must go through in step: a group's collectives, one
    direction of one pair, or the making of one group.
    """

    rank: int
    number: int  # counts this rank's calls, from 1
    lane: str
    position: int  # counts this rank's calls in the lane, from 1
    members: Sequence[int]
    op: str
    group: str = "world"
    terms: Terms = ()
    site: Site = ()
    needs_all: bool = True  # False if it may finish before every member has come
    first_use: bool = False  # it is only the wait for a communicator, which the op named here began
    queued: bool = False  # it returns once it is queued on a device
    splits: Splits | None = None
    settles: Slot | None = None  # the receive from any rank that turned out to be this
    time: float = 0.0

    @property
    def slot(self) -> Slot:
        return self.lane, self.position


# A Call as it travels: its pattern, which leaves out what changes each time, then its number, position and
# time. Programs repeat themselves, so a batch carries few patterns. Plain tuples pickle fastest.
Occurrence = tuple[Call, int, int, float]


def call_of(occurrence: Occurrence) -> Call:
    pattern, number, position, time = occurrence
    # The same as `_replace`, in a third of the time.
    return tuple.__new__(Call, (pattern[0], number, pattern[2], position, *pattern[4:-1], time))


class Span(NamedTuple):
    """A thread enters a call or a wait for it, or leaves (`name` is None). Only traces use these."""

    thread: int
    time: float
    name: str | None
    group: str = ""
    site: Site = ()


class Doing(Enum):
    ACTIVE = auto()  # may make a call unprompted
    WAITS = auto()  # for one known call
    BLOCKED = auto()  # inside torch, behind the device or on the store: only another rank's doing wakes it
    JOINS = auto()  # a thread that waits, is blocked or joins
    PARKED = auto()  # a helper on a lock or queue: another thread could wake it, and it may then make a call
    TICKS = auto()  # makes no calls, but runs unprompted, and so could wake a parked thread
    UNSEEN = auto()  # a dump shows no threads; it is taken to wait for its unfinished calls
    IDLE = auto()  # makes no calls and wakes nobody


class Queued(NamedTuple):
    """A call that is on a device and has not finished."""

    call: Call
    behind: tuple[int, ...] = ()  # the numbers of calls that must finish before it can start
    batch: int = 0  # calls of one batch finish together


class ThreadState(NamedTuple):
    name: str
    doing: Doing
    site: Site = ()
    call: int | None = None  # the number of the call that it WAITS for
    handling: str | None = None  # the exception that it is in the middle of
    keys: tuple[str, ...] = ()  # those that it waits for in the store


class RankState(NamedTuple):
    """A rank's answer when it is asked what it is doing."""

    rank: int
    calls: int  # how many it has made
    threads: tuple[ThreadState, ...]  # the main thread first
    unfinished: frozenset[int] = frozenset()  # numbers of calls not known to have finished
    expiring: frozenset[int] = frozenset()  # those of them with a short timeout
    busy: bool = False  # torch's own threads are at work, so a call may be about to finish
    ended: str | None = None  # how the program ended: "returned", "skipped" or "failed"
    finished: bool = False  # it has also seen out its threads and its device work
    queued: tuple[Queued, ...] = ()
    syncs: int = 0  # how many times it has waited for a device
