"""Ties a process group's life to the supervisor's, however the supervisor ends."""

import contextlib
import fcntl
import os
import select
import signal
import sys
import threading

_held: set[int] = set()


class Lifeline:
    """A pipe that is never written to. Its closing kills the process group at the far end."""

    def __init__(self) -> None:
        self.far_end, self._near_end = os.pipe()
        _held.add(self._near_end)

    def cut(self) -> None:
        if self._near_end in _held:
            _held.remove(self._near_end)
            os.close(self._near_end)
        self._near_end = -1


def hang_from(far_end: int) -> None:
    """Become a process group that dies when the lifeline is cut."""
    if os.getsid(0) != os.getpid():
        os.setsid()
    if sys.platform == "linux":  # the kernel sends the signal, so no thread is needed, nor the GIL
        fcntl.fcntl(far_end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(far_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(far_end, fcntl.F_SETFL, os.O_ASYNC)
        already_cut = select.poll()
        already_cut.register(far_end)
        if already_cut.poll(0):
            kill_group(os.getpid())
    else:
        threading.Thread(
            target=_die_at_end_of, args=(far_end,), name="mesh-harness lifeline", daemon=True
        ).start()


def _die_at_end_of(far_end: int) -> None:
    os.read(far_end, 1)
    kill_group(os.getpid())


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _let_go_in_forks() -> None:
    while _held:  # or a fork of the supervisor would keep the ranks alive after it
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_in_forks)
