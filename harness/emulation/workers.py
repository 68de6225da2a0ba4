"""The threads that stand in for the device: one for each stream that has queued work."""

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from harness._util import timing
from harness.emulation.runtime import native
from harness.emulation.unsupported import refuse

_NAME = "mesh-harness GPU"
_queues: dict[int, queue.SimpleQueue[tuple[Any, Callable[[], object]] | None]] = {}
_lock = threading.Lock()


def run_later(ticket: Any, work: Callable[[], object]) -> None:
    with _lock:
        if ticket.queue not in _queues:
            _queues[ticket.queue] = queue.SimpleQueue()
            threading.Thread(target=_serve, args=(ticket.queue,), name=_NAME, daemon=True).start()
        _queues[ticket.queue].put((ticket, work))


def run_now(name: str, device: torch.device, work: Callable[[], tuple[Any, Any, Any]]) -> Any:
    """A kernel in Python, on this thread. It gives its result, and the tensors that it read and wrote."""
    stream = torch.cuda.current_stream(device)
    if native.is_captured(stream):
        refuse(f"{name} in a CUDA graph")
    native.catch_up(stream)
    was_inside = native.set_inside_kernel(True)
    try:
        result, reads, writes = work()
    finally:
        native.set_inside_kernel(was_inside)
    native.enqueue(stream, name, reads, writes).finish("")
    return result


def wait_for_gloo(work: Any) -> None:
    """If gloo's thread dropped the Work last, it would free its tensors, which at exit aborts the process."""
    try:
        work.wait()
    finally:
        if isinstance(work, dist.Work):
            native.wait_until_sole_owner(work)


def _serve(number: int) -> None:
    with torch.inference_mode():
        while True:
            if not _run_next(number):
                with _lock:
                    if _queues[number].empty():
                        del _queues[number]
                        return


def _run_next(number: int) -> bool:
    try:
        queued = _queues[number].get(timeout=timing.STREAM_IDLE)
    except queue.Empty:
        return False
    if queued:
        _run(*queued)
    return bool(queued)


def _run(ticket: Any, work: Callable[[], object]) -> None:
    ticket.wait_for_turn()
    try:
        work()
    except Exception as error:
        ticket.finish(f"Work that was queued on an emulated GPU failed: {error}")
    else:
        ticket.finish("")


@atexit.register
def _stop() -> None:
    """A thread that is inside torch while Python finalises aborts the process."""
    with _lock:
        for waiting in _queues.values():
            waiting.put(None)
    deadline = time.monotonic() + timing.STREAM_EXIT
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join(max(deadline - time.monotonic(), 0))


os.register_at_fork(after_in_child=_queues.clear)
