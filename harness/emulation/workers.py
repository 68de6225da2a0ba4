"""The threads that stand in for the device: one for each stream that has queued work."""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

_IDLE_SECONDS = 5.0
_queues: dict[int, queue.SimpleQueue[tuple[Any, Callable[[], object]]]] = {}
_lock = threading.Lock()


def run_later(ticket: Any, work: Callable[[], object]) -> None:
    with _lock:
        if ticket.queue not in _queues:
            _queues[ticket.queue] = queue.SimpleQueue()
            threading.Thread(
                target=_serve, args=(ticket.queue,), name="mesh-harness GPU", daemon=True
            ).start()
        _queues[ticket.queue].put((ticket, work))


def _serve(number: int) -> None:
    with torch.inference_mode():
        while True:
            try:
                _run(*_queues[number].get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with _lock:
                    if _queues[number].empty():
                        del _queues[number]
                        return


def _run(ticket: Any, work: Callable[[], object]) -> None:
    ticket.wait_for_turn()
    try:
        work()
    except Exception as error:
        ticket.finish(f"Work that was queued on an emulated GPU failed: {error}")
    else:
        ticket.finish("")


os.register_at_fork(after_in_child=_queues.clear)
