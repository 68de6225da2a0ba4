"""Says what each thread of this rank is doing, and whether it could still make a call."""

import linecache
import re
import signal
import sys
import threading
import traceback
from itertools import takewhile
from types import FrameType

from harness.frames import Origin, origin, site_of
from harness.watch.rank.reach import Reach, reach_of
from harness.watch.rank.recorder import Recorder
from harness.watch.rank.tasks import NativeThreads, Sleep, sleep_of
from harness.watch.records import SHORT_TIMEOUT, Doing, RankState, ThreadState

OWN_THREAD = "mesh-harness"  # the start of the names of the harness's threads

# Libraries' service loops, as (module, function). They neither make calls nor wake code that does.
_SERVICES = {
    ("tqdm._monitor", "run"),
    ("rich.live", "run"),
    ("rich.progress", "run"),
    ("logging.handlers", "_monitor"),
    ("multiprocessing.queues", "_feed"),
    ("multiprocessing.resource_sharer", "_serve"),
    ("torch.utils.data._utils.pin_memory", "_pin_memory_loop"),
    ("tensorboard.summary.writer.event_file_writer", "run"),
}
_WAITS_IN_TORCH = {"_engine_run_backward", "wait_tensor"}
_READS_THE_DEVICE = re.compile(r"\.(item|cpu|tolist|synchronize)\(|_cuda_synchronize\(")


class Examiner:
    def __init__(self, rank: int, recorder: Recorder | None) -> None:
        self._rank, self._recorder = rank, recorder
        self._native = NativeThreads()
        self._main = threading.get_ident()
        self._main_task = threading.get_native_id()  # after a fork, the Thread object has the parent's

    def state(self, ended: str | None, finished: bool) -> RankState:
        recorder = self._recorder
        calls = recorder.calls if recorder else 0
        entries = recorder.open.unfinished() if recorder else []
        unfinished = frozenset(entry.number for entry in entries)
        expiring = frozenset(entry.number for entry in entries if entry.expires_soon())
        stream_held = any(entry.holds_stream for entry in entries)
        known = {thread.ident: thread for thread in threading.enumerate()}
        busy = self._native.busy({self._main_task, *(thread.native_id for thread in known.values())})
        frames = sys._current_frames()
        # With this frame in it, the dict is a cycle that holds the program's variables. On torch 2.7,
        # collecting that cycle can empty a DTensor that is still in use.
        del frames[threading.get_ident()]
        states: dict[int, ThreadState] = {}
        for ident in sorted(frames, key=lambda ident: (ident != self._main, ident)):
            thread = known.get(ident)
            name = thread.name if thread else "a thread of torch's"
            if not name.startswith(OWN_THREAD):
                site, handling = site_of(frames[ident]), _handling(ident)
                doing, call = self._doing(ident, thread, frames[ident], ended is not None, stream_held)
                states[ident] = ThreadState(name, doing, site, call, handling)
        for ident, state in states.items():
            joined = states.get(_joined_by(frames[ident]) or 0)
            if state.doing is Doing.PARKED and joined:  # only that thread's end wakes it
                if joined.doing in (Doing.WAITS, Doing.BLOCKED):
                    states[ident] = state._replace(doing=Doing.BLOCKED)
                elif joined.doing is Doing.IDLE:
                    states[ident] = state._replace(doing=Doing.ACTIVE)
        # Waiting for a GPU spins, so there the CPU says nothing.
        busy = busy and not stream_held
        return RankState(
            self._rank, calls, tuple(states.values()), unfinished, expiring, busy, ended, finished
        )

    def _doing(
        self, ident: int, thread: threading.Thread | None, frame: FrameType, ended: bool, stream_held: bool
    ) -> tuple[Doing, int | None]:
        waiting = self._recorder.waiting.get(ident) if self._recorder else None
        task = self._main_task if ident == self._main else thread.native_id if thread else None
        if waiting:
            entry, timeout = waiting
            moving = not entry.pattern.queued and sleep_of(task) is Sleep.AWAKE
            expiring = timeout and timeout < SHORT_TIMEOUT
            return Doing.ACTIVE if moving or expiring else Doing.WAITS, entry.number
        if (ended and ident == self._main) or _is_service(frame):
            return Doing.IDLE, None
        if stream_held and _READS_THE_DEVICE.search(
            linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        ):
            return Doing.BLOCKED, None

        sleep = sleep_of(task)
        endless = sleep is Sleep.UNTIL_WOKEN or (sleep is Sleep.UNKNOWN and _waits_without_timeout(frame))
        if _in_torch(frame):
            known_wait = any(
                outer.f_code.co_name in _WAITS_IN_TORCH for outer in takewhile(_in_torch, _stack(frame))
            )
            if endless or (known_wait and sleep is not Sleep.AWAKE):
                return Doing.BLOCKED, None
        if ident == self._main:  # an alarm's handler can break it out of a wait in Python
            return Doing.PARKED if endless and not signal.getitimer(signal.ITIMER_REAL)[
                0
            ] else Doing.ACTIVE, None
        reach = reach_of(frame)
        if reach is Reach.CALLS:
            return Doing.PARKED if endless else Doing.ACTIVE, None
        return Doing.TICKS if reach is Reach.WAKING and not endless else Doing.IDLE, None


def _stack(frame: FrameType) -> list[FrameType]:
    return [outer for outer, _ in traceback.walk_stack(frame)]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _in_torch(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] == "torch"


def _is_service(frame: FrameType) -> bool:
    if (_module(frame), frame.f_code.co_name) == ("concurrent.futures.thread", "_worker"):
        return bool(frame.f_locals["work_queue"].empty())
    # One that is inside a callback of the user's is judged by that code.
    own = takewhile(lambda outer: origin(outer.f_code.co_filename) is not Origin.USER, _stack(frame))
    return any((_module(outer), outer.f_code.co_name) in _SERVICES for outer in own)


def _waits_without_timeout(frame: FrameType) -> bool:
    return _module(frame) == "threading" and frame.f_locals.get("timeout", 0) in (None, -1)


def _joined_by(frame: FrameType) -> int | None:
    for outer in _stack(frame)[:2]:
        if (_module(outer), outer.f_code.co_name) == ("threading", "join"):
            return getattr(outer.f_locals.get("self"), "ident", None)
    return None


def _handling(ident: int) -> str | None:
    """A rank in a `finally` or `except` block has a cause to show that it has not yet reported."""
    current: object = sys._current_exceptions().get(ident)
    error = current[1] if isinstance(current, tuple) else current  # a tuple before Python 3.12
    if not isinstance(error, Exception):
        return None
    return "".join(traceback.format_exception_only(error)).strip().partition("\n")[0][:200]
