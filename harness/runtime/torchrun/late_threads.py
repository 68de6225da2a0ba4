"""Waits for the threads that a round's body leaves, so that their faults do not land on the next."""

import sys
import threading
from collections.abc import Collection

from harness._util import clock, frames, timing
from harness.hangs.rank.tasks import Sleep, sleep_of

frames.mark(__file__, frames.Role.JOINER)

_LOOKS_TO_BE_SURE = 3  # a thread may be between being handed a job and waking


def see_out(earlier: Collection[threading.Thread]) -> None:
    """Unlike a process that exits, this one cannot tell its pools to stop, so it leaves the idle."""
    calm = 0
    while calm < _LOOKS_TO_BE_SURE:
        late = [thread for thread in threading.enumerate() if not thread.daemon and thread not in earlier]
        if not late:
            return
        calm = 0 if any(map(_is_at_work, late)) else calm + 1
        clock.sleep(timing.THREAD_WAKES)


def _is_at_work(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    if type(thread).__module__ == "concurrent.futures.process":
        return False
    in_torch_or_ours = frame and frames.origin(frame.f_code.co_filename) is frames.Origin.PLUMBING
    return in_torch_or_ours or sleep_of(thread.native_id) is not Sleep.UNTIL_WOKEN
