"""What the operating system says that this process's threads are doing."""

import contextlib
import platform
import time
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path
from typing import Any

import psutil

from harness._util import clock, timing

_TASKS = Path("/proc/self/task")
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_FUTEX_PRIVATE = 128
_BUSY_SHARE = 0.15  # of one core; gloo's idle polling takes about a hundredth


class Sleep(Enum):
    AWAKE = auto()
    UNTIL_WOKEN = auto()  # only another thread of this process can end it
    OTHER = auto()  # a timer, a file, a socket or another process may end it
    UNKNOWN = auto()


def sleep_of(task: int | None) -> Sleep:
    # A thread that wakes for a moment looks awake for longer on a crowded machine, so look again.
    for _ in range(8):
        try:
            fields = (_TASKS / str(task) / "syscall").read_text().split()
        except OSError:
            return Sleep.UNKNOWN
        if fields[0] != "running":
            endless = fields[0] == _FUTEX and int(fields[2], 16) & _FUTEX_PRIVATE and fields[4] == "0x0"
            return Sleep.UNTIL_WOKEN if endless else Sleep.OTHER
        clock.sleep(timing.QUICK_POLL)
    return Sleep.AWAKE


class NativeThreads:
    """Tells whether the threads that run no Python, such as gloo's, have worked since it was last asked."""

    def __init__(self) -> None:
        self._asked = clock.monotonic()
        self._used: dict[int, float] = {}

    def busy(self, python_tasks: Collection[int | None], only_torchs: bool) -> bool:
        before, since = self._used, self._asked
        self._asked = clock.monotonic()
        if _TASKS.is_dir():
            threads = psutil.Process().threads()
            threads = [
                thread
                for thread in (_torchs(threads) if only_torchs else threads)
                if thread.id not in python_tasks
            ]
            self._used = {thread.id: thread.user_time + thread.system_time for thread in threads}
        elif only_torchs:
            return False
        else:  # the whole process, less the asking thread
            self._used = {0: time.process_time() - time.thread_time()}
        used = sum(seconds - before.get(task, seconds) for task, seconds in self._used.items())
        return used > _BUSY_SHARE * (self._asked - since) or Sleep.AWAKE in map(sleep_of, self._used)


def _torchs(threads: list[Any]) -> list[Any]:
    """By name. NCCL's threads have none of their own, and take that of the thread that made them."""
    found, seen = [], set()
    for thread in sorted(threads, key=lambda thread: thread.id):
        with contextlib.suppress(OSError):
            name = (_TASKS / str(thread.id) / "comm").read_text()
            if (
                "gloo" in name
                or name.startswith("pt_tcpstore")
                or (name.startswith("pt_autograd") and name not in seen)
            ):
                found.append(thread)
            seen.add(name)
    return found
