"""Says what each thread of this rank is doing, and whether it could still make a call.

A thread is stuck only in a watched call, on the job's store, or in a join of one that is. Any other wait
of the main thread proves nothing.
"""

import signal
import sys
import threading
import traceback
from itertools import takewhile
from types import FrameType

import psutil

from harness._util import timing
from harness._util.calls import OWN_THREAD
from harness._util.frames import Origin, Role, origin, roles_of, site_of
from harness.hangs.rank import device_waits
from harness.hangs.rank.open_calls import OpenCall
from harness.hangs.rank.reach import may_call
from harness.hangs.rank.recorder import Recorder, Wait
from harness.hangs.rank.tasks import NativeThreads, Sleep, sleep_of
from harness.hangs.records import Doing, Queued, RankState, ThreadState, call_of

# Libraries' service loops, as (module, function). They make no calls, and progress bars wake nobody either.
_PROGRESS_BARS = {("tqdm._monitor", "run"), ("rich.live", "run"), ("rich.progress", "run")}
_SERVICES = {
    ("lightning.fabric.strategies.launchers.subprocess_script", "run"),
    ("lightning_fabric.strategies.launchers.subprocess_script", "run"),
    ("logging.handlers", "_monitor"),
    ("multiprocessing.queues", "_feed"),
    ("multiprocessing.resource_sharer", "_serve"),
    ("torch.utils.data._utils.pin_memory", "_pin_memory_loop"),
    ("tensorboard.summary.writer.event_file_writer", "run"),
}
_WAITS_IN_TORCH = {"_engine_run_backward", "wait_tensor"}
_STUCK = Doing.WAITS, Doing.BLOCKED, Doing.JOINS


class Examiner:
    def __init__(self, rank: int, recorder: Recorder | None) -> None:
        self._rank, self._recorder = rank, recorder
        self._native = NativeThreads()
        self._main = threading.get_ident()
        self._main_task = threading.get_native_id()  # after a fork, the Thread object has the parent's

    def state(self, ended: str | None, finished: bool, spins: bool = False) -> RankState:
        recorder = self._recorder
        calls, syncs = recorder.calls if recorder else 0, device_waits.count
        entries = recorder.open.unfinished() if recorder else []
        waits = dict(recorder.waiting) if recorder else {}
        queued = [entry for entry in entries if entry.marker is not None]
        threads = {thread.ident: thread for thread in threading.enumerate()}
        tasks = {ident: thread.native_id for ident, thread in threads.items()}
        tasks |= {self._main: self._main_task, **{ident: wait.task for ident, wait in waits.items()}}
        # NCCL spins while it waits, on threads of its own too.
        spins |= bool(queued) or any(wait.entry and wait.entry.pattern.queued for wait in waits.values())
        busy = self._native.busy(set(tasks.values()), only_torchs=spins)
        frames = sys._current_frames()
        # With this frame in it, the dict is a cycle that holds the program's variables. On torch 2.7,
        # collecting that cycle can empty a DTensor that is still in use.
        del frames[threading.get_ident()]
        if threading.get_ident() == self._main:  # its last words
            frames[self._main] = sys._getframe(1)
        states: dict[int, ThreadState] = {}
        for ident in sorted(frames, key=lambda ident: (ident != self._main, ident)):
            name = threads[ident].name if ident in threads else "a thread of torch's"
            if not name.startswith(OWN_THREAD):
                frame, wait = frames[ident], waits.get(ident)
                if finished and ident == self._main:
                    doing = Doing.IDLE
                elif _waits_for_device(ident, frame, queued):
                    doing, wait = Doing.BLOCKED, None
                else:
                    doing = _watched(wait) if wait else self._unwatched(ident, frame, tasks.get(ident))
                call = wait.entry.number if wait and wait.entry else None
                keys = wait.keys if wait else ()
                states[ident] = ThreadState(name, doing, site_of(frame), call, _handling(ident), keys)
        self._follow_joins(states, frames, {ident for ident, thread in threads.items() if not thread.daemon})
        return RankState(
            self._rank,
            calls,
            tuple(states.values()),
            frozenset(entry.number for entry in entries),
            frozenset(entry.number for entry in entries if entry.expires_soon()),
            busy,
            ended,
            finished,
            tuple(map(_described, queued)),
            syncs,
        )

    def _unwatched(self, ident: int, frame: FrameType, task: int | None) -> Doing:
        sleep = sleep_of(task)
        endless = sleep is Sleep.UNTIL_WOKEN or (sleep is Sleep.UNKNOWN and _waits_without_timeout(frame))
        if _in_torch(frame):  # such as DDP's reducer, whose waits are in C++
            inside = takewhile(_in_torch, _stack(frame))
            if endless or (
                any(outer.f_code.co_name in _WAITS_IN_TORCH for outer in inside) and sleep is not Sleep.AWAKE
            ):
                return Doing.BLOCKED
        if ident == self._main:
            return Doing.ACTIVE
        # One that is inside a callback of the user's is judged by that code.
        own = takewhile(lambda outer: origin(outer.f_code.co_filename) is not Origin.USER, _stack(frame))
        places = set(map(_place, own))
        if places & _PROGRESS_BARS or _is_idle_pool_worker(frame):
            return Doing.IDLE
        if not places & _SERVICES and may_call(frame):
            return Doing.PARKED if endless else Doing.ACTIVE
        return Doing.IDLE if endless else Doing.TICKS

    def _follow_joins(
        self, states: dict[int, ThreadState], frames: dict[int, FrameType], lasting: set[int | None]
    ) -> None:
        for _ in states:  # a join of a join is followed in the next round
            for ident, state in states.items():
                if state.doing not in _STUCK and not (
                    ident == self._main and (state.doing is Doing.IDLE or _may_be_signalled())
                ):
                    joined = _joined_by(frames[ident], frames, lasting - {ident})
                    if any(other in states and states[other].doing in _STUCK for other in joined):
                        states[ident] = state._replace(doing=Doing.JOINS)


def _described(entry: OpenCall) -> Queued:
    return Queued(call_of((entry.pattern, entry.number, entry.position, 0.0)), entry.behind, entry.batch)


def _waits_for_device(ident: int, frame: FrameType, queued: list[OpenCall]) -> bool:
    if _place(frame) == ("torch.distributed.distributed_c10d", "destroy_process_group"):  # it flushes
        return bool(queued)
    wait = device_waits.of(ident, frame)
    return bool(wait and any(wait.whole_device or entry.holds is not None for entry in queued))


def _watched(wait: Wait) -> Doing:
    spins = wait.entry and wait.entry.pattern.queued
    if (wait.timeout and wait.timeout < timing.SHORT_TIMEOUT) or (
        not spins and sleep_of(wait.task) is Sleep.AWAKE
    ):
        return Doing.ACTIVE
    if wait.keys and psutil.Process().children():  # one of them may set the key
        return Doing.ACTIVE
    return Doing.WAITS if wait.entry and not wait.to_its_end else Doing.BLOCKED


def _stack(frame: FrameType) -> list[FrameType]:
    return [outer for outer, _ in traceback.walk_stack(frame)]


def _place(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _in_torch(frame: FrameType) -> bool:
    return _place(frame)[0].partition(".")[0] == "torch"


def _is_idle_pool_worker(frame: FrameType) -> bool:
    """Whoever could hand it a job that makes calls is judged to make them."""
    return _place(frame) == ("concurrent.futures.thread", "_worker") and frame.f_locals["work_queue"].empty()


def _waits_without_timeout(frame: FrameType) -> bool:
    return _place(frame)[0] == "threading" and frame.f_locals.get("timeout", 0) in (None, -1)


def _may_be_signalled() -> bool:
    """Python runs a signal's handler in the middle of a join."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    has_own = any(code and origin(code.co_filename) is Origin.USER for code in handlers)
    return has_own or bool(signal.getitimer(signal.ITIMER_REAL)[0])


def _joined_by(frame: FrameType, frames: dict[int, FrameType], lasting: set[int | None]) -> set[int | None]:
    """The threads that must all end, or finish their jobs, before this one can go on."""
    for outer in _stack(frame)[:2]:
        if _place(outer) == ("threading", "_shutdown") or Role.JOINER in roles_of(outer.f_code.co_filename):
            return lasting
        if _place(outer) == ("threading", "join") and outer.f_locals["timeout"] is None:
            return {outer.f_locals["self"].ident}
        if _place(outer) == ("concurrent.futures._base", "result") and outer.f_locals["timeout"] is None:
            future = outer.f_locals["self"]
            return {ident for ident, theirs in frames.items() if future in _futures_run_in(theirs)}
    return set()


def _futures_run_in(frame: FrameType) -> list[object]:
    jobs = [outer for outer in _stack(frame) if _place(outer) == ("concurrent.futures.thread", "run")]
    return [getattr(job.f_locals["self"], "future", None) for job in jobs]


def _handling(ident: int) -> str | None:
    """A rank in a `finally` or `except` block has a cause to show that it has not yet reported."""
    current: object = sys._current_exceptions().get(ident)
    error = current[1] if isinstance(current, tuple) else current  # a tuple before Python 3.12
    if not isinstance(error, Exception):
        return None
    return "".join(traceback.format_exception_only(error)).strip().partition("\n")[0][:200]
