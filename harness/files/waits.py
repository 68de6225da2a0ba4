"""On a rank: logs Python's own waits, for a thread of its own or for another process."""

import concurrent.futures
import functools
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.synchronize
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from harness._util import frames
from harness.files import shim

frames.mark(__file__, frames.Role.SILENT)

_CHANNEL = "multiprocessing"
_MACHINERY = ("threading", "concurrent.futures.thread", "multiprocessing.queues", "torch.utils.data")

# Each with the result that means that it has not waited.
_JOINS: list[tuple[Any, str, object]] = [
    (threading.Thread, "join", ...),
    (threading.Thread, "is_alive", True),
    (threading.Event, "wait", False),
    (threading.Event, "is_set", False),
    (threading.Semaphore, "acquire", False),
    (threading.Condition, "wait_for", False),
    (queue.Queue, "get", ...),
    (queue.Queue, "join", ...),
    (concurrent.futures, "wait", ...),
    (concurrent.futures.Future, "result", ...),
    (concurrent.futures.Future, "exception", ...),
    (concurrent.futures.Future, "done", False),
    (concurrent.futures.ThreadPoolExecutor, "shutdown", ...),
]
_BOTH_WAYS = [(threading.Barrier, "wait"), (multiprocessing.managers.BaseProxy, "_callmethod")]
_BETWEEN_PROCESSES = [
    (multiprocessing.queues.Queue, "put", "get"),
    (multiprocessing.queues.SimpleQueue, "put", "get"),
    (multiprocessing.connection.Connection, "send", "recv"),
    (multiprocessing.synchronize.Event, "set", "wait"),
]


def _wrap(
    holder: Any, name: str, before: str = "", after: tuple[str, ...] = (), unless: object = ...
) -> None:
    real: Callable[..., Any] = getattr(holder, name)

    @functools.wraps(real)
    def logged(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe().f_back
        # A loader's queue, or a thread's start, says nothing of who has finished which file.
        counts = caller is not None and not str(caller.f_globals.get("__name__")).startswith(_MACHINERY)
        counts = counts and caller is not None and not frames.is_ours(caller.f_code.co_filename)
        del caller
        if counts and before:
            shim.note(before, 0, _CHANNEL)
        result = real(*args, **kwargs)
        for kind in after if counts and result is not unless else ():
            if kind != "join" or threading.current_thread() is threading.main_thread():
                shim.note(kind, 0, _CHANNEL)
        return result

    setattr(holder, name, logged)


def install() -> None:
    for holder, name, unless in _JOINS:
        _wrap(holder, name, after=("join",), unless=unless)
    for holder, name in _BOTH_WAYS:
        _wrap(holder, name, before="give", after=("take", "join"))
    for holder, gives, takes in _BETWEEN_PROCESSES:
        _wrap(holder, gives, before="give")
        _wrap(holder, takes, after=("take", "join"), unless=False)
