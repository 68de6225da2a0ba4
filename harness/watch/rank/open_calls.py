"""Keeps track of this rank's calls that have not finished."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from harness.calls import POINT_TO_POINT
from harness.intercept.chain import Use
from harness.watch.records import SHORT_TIMEOUT, Call

_MOST_UNPOLLED = 4096
# gloo's Work for these says "completed" only after a wait, which may happen unseen in C++.
_UNPOLLABLE = (*POINT_TO_POINT, "reduce_scatter")


@dataclass(slots=True)
class OpenCall:
    pattern: Call
    number: int
    position: int
    use: Use | None
    timeout: float | None
    work: dist.Work | None = None  # held only if it can say when it has finished
    event: Any = None  # in its place, for a blocking call that is queued
    holds_stream: bool = False  # later device work is queued behind it

    def has_finished(self) -> bool:
        return bool(self.work.is_completed() if self.work else self.event and self.event.query())

    def expires_soon(self) -> bool:
        timeout = self.timeout or (self.use and self.use.group.timeout(self.use.transport))
        return bool(timeout and timeout < SHORT_TIMEOUT)


class OpenCalls:
    def __init__(self) -> None:
        self._open: dict[int, OpenCall] = {}
        self._next_sweep = 0
        self._polled: dict[dist.Work, OpenCall] = {}
        self._unpolled: weakref.WeakKeyDictionary[dist.Work, OpenCall] = weakref.WeakKeyDictionary()
        self._latest = threading.local()

    def add(self, entry: OpenCall) -> None:
        if len(self._open) > self._next_sweep:
            self.unfinished()
        self._open[entry.number] = entry

    def started(self, entry: OpenCall, work: dist.Work | None) -> None:
        """The backend has taken the call. torch hands the caller this same Work, if it is still alive."""
        queued = entry.pattern.queued
        if queued and torch.cuda.is_current_stream_capturing():  # a query would spoil the CUDA graph
            self.close(entry)
        elif work is None and queued:  # a blocking call, on the current stream
            entry.event, entry.holds_stream = torch.cuda.current_stream().record_event(), True
        elif work is None:
            self.close(entry)
        elif queued or entry.pattern.op not in _UNPOLLABLE:
            self._polled[work], entry.work = entry, work
        else:
            self._unpolled[work], self._latest.work = entry, work

    def of(self, work: dist.Work) -> OpenCall | None:
        return self._polled.get(work) or self._unpolled.get(work)

    def waited(self, entry: OpenCall, work: dist.Work) -> None:
        if entry.pattern.queued:  # only the stream has been told to wait
            entry.holds_stream = True
            return
        self.close(entry)
        if entry.work is None:
            self._unpolled.pop(work, None)
            self._latest.work = None

    def close(self, entry: OpenCall) -> None:
        self._open.pop(entry.number, None)
        if entry.work:
            self._polled.pop(entry.work, None)

    def unfinished(self) -> list[OpenCall]:
        entries = list(self._open.values())
        forgotten = [entry for entry in entries if not (entry.work or entry.event)][:-_MOST_UNPOLLED]
        for entry in [entry for entry in entries if entry.has_finished()] + forgotten:
            self.close(entry)
        self._next_sweep = 2 * len(self._open)
        return list(self._open.values())
