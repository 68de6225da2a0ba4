"""Whether a thread that stays inside one native call waits for other ranks. Without evidence, it does not."""

import gc
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType

import torch
import torch.distributed as dist

from harness._torch import c10d
from harness.hangs.dumps.history import End, History
from harness.hangs.live.journal import Journal
from harness.hangs.records import Doing, ThreadState
from harness.intercept import tap


def waits(
    frame: FrameType, threads: Sequence[ThreadState], history: History, journal: Journal, thorough: bool
) -> bool:
    """`frame` is the innermost of the first of `threads`. Only a `thorough` answer can prove a deadlock."""
    may_be_woken = any(thread.doing is Doing.TICKS for thread in threads[1:])
    if frame.f_globals is vars(tap):
        return not (journal.awaits_a_future and may_be_woken)
    if c10d.is_in_a_call(frame):
        return True
    if not any(
        lane.queued and any(end != End.FINISHED for end in lane.ends) for lane in history.lanes.values()
    ):
        return threads[0].doing is Doing.BLOCKED and not may_be_woken
    if frame.f_code is getattr(torch.cuda.synchronize, "__code__", None):
        return True
    # An asynchronous call holds up a stream only once it is waited for. Until then, the stream is at work.
    unawaited = (work for work in _works() if work not in journal.awaited and not work.is_completed())
    return _is_a_stream_held() and not (thorough and next(unawaited, None))


def _is_a_stream_held() -> bool:
    used = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    return not all(torch.cuda.default_stream(index).query() for index in used)


def _works() -> Iterator[dist.Work]:
    """Those that the program holds. This is slow, but to note each as it is made would slow every call."""
    held = gc.get_referents(*gc.get_objects())
    for thread, top in sys._current_frames().items():
        if thread != threading.get_ident():
            held += [value for frame, _ in traceback.walk_stack(top) for value in frame.f_locals.values()]
    yield from (each for each in held if issubclass(type(each), dist.Work))
