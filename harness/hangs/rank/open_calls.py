"""Keeps track of this rank's calls that have not finished, and of which are queued behind which."""

import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from harness._util import timing
from harness._util.calls import POINT_TO_POINT
from harness.hangs.rank import device_waits
from harness.hangs.records import Call
from harness.intercept.chain import Use

_MOST_UNPOLLED = 4096
# gloo's Work for these says "completed" only after a wait, which may happen unseen in C++.
_UNPOLLABLE = (*POINT_TO_POINT, "reduce_scatter")


@dataclass(slots=True, eq=False)
class OpenCall:
    pattern: Call
    number: int
    position: int
    use: Use | None
    timeout: float | None
    work: dist.Work | None = None  # held only on the host, and if it can say when it has finished
    # For a queued call. Its Work is never held, as that would keep its tensors on the device.
    marker: Any = None  # a future or an event that tells of its end
    behind: tuple[int, ...] = ()  # the calls that must finish before it can start
    batch: int = 0  # the first of the calls that finish together with it
    holds: set[object] | None = None  # the streams that are known to wait for it

    def has_finished(self) -> bool:
        if self.work:
            # One that timed out with nobody waiting is as abandoned as one that never ends.
            return self.work.is_completed() and not (self.use and self.use.direct and self._timed_out())
        return self.marker is not None and device_waits.is_done(self.marker)

    def _timed_out(self) -> bool:
        try:
            return bool(self.expires_soon() and self.work and self.work.get_future().value() is self)
        except RuntimeError:
            return True

    def expires_soon(self) -> bool:
        timeout = self.timeout or (self.use and self.use.group.timeout(self.use.transport))
        return bool(timeout and timeout < timing.SHORT_TIMEOUT)


class OpenCalls:
    def __init__(self) -> None:
        self._open: dict[int, OpenCall] = {}
        self._next_sweep = 0
        self._polled: dict[dist.Work, list[OpenCall]] = {}
        self._unpolled: weakref.WeakKeyDictionary[dist.Work, list[OpenCall]] = weakref.WeakKeyDictionary()
        self._latest = threading.local()
        self._last_on: dict[object, OpenCall] = {}  # by communicator

    def add(self, entry: OpenCall) -> None:
        if len(self._open) > self._next_sweep:
            self.unfinished()
        self._open[entry.number] = entry

    def started(self, entry: OpenCall, work: dist.Work | None) -> None:
        """The host's backend has taken the call. torch hands the caller this same Work, if it still lives."""
        if work is None:
            self.close(entry)
        elif entry.pattern.op in _UNPOLLABLE:
            self._unpolled[work], self._latest.work = [entry], work
        else:
            self._polled[work], entry.work = [entry], work

    def queued(self, entries: list[OpenCall], work: dist.Work | None) -> None:
        """One call or a batch is on the device. A blocking one may have no Work."""
        if not entries or torch.cuda.is_current_stream_capturing():  # it runs only when the graph does
            return
        first, stream = entries[0], torch.cuda.current_stream()
        assert first.use
        lone = first.pattern.members if first.use.is_pair else ()
        last, self._last_on[first.use.group.key, lone] = self._last_on.get((first.use.group.key, lone)), first
        held = [entry.number for entry in list(self._open.values()) if entry.holds and stream in entry.holds]
        behind = (*held[-1:], *([last.number] if last else []))
        marker = work.get_future_result() if work else stream.record_event()  # type: ignore[attr-defined]
        for entry in entries:
            entry.marker, entry.behind, entry.batch = marker, behind, first.number
            # Waits in C++ go unseen, so a call that torch made is taken to hold some stream.
            entry.holds = {stream} if work is None else None if first.use.direct else set()
            self.add(entry)
        self._latest.work = work if first.use.direct else None
        if work and first.use.direct:
            self._unpolled[work] = entries

    def of(self, work: dist.Work) -> list[OpenCall]:
        return self._polled.get(work) or self._unpolled.get(work, [])

    def waited(self, entries: list[OpenCall], work: dist.Work, on_host: bool) -> None:
        for entry in entries:
            if on_host:
                self.close(entry)
            else:
                entry.holds = {*(entry.holds or ()), torch.cuda.current_stream()}
        if entries[0].work is None:
            self._latest.work = None

    def waited_for_a_future(self, failed: bool) -> None:
        """Which call's it was cannot be told."""
        for entry in list(self._open.values()):
            if entry.marker is not None:
                entry.holds = entry.holds or set()
            elif failed and entry.work and entry.work.is_completed():
                self.close(entry)

    def close(self, entry: OpenCall) -> None:
        self._open.pop(entry.number, None)
        if entry.work:
            self._polled.pop(entry.work, None)

    def unfinished(self) -> list[OpenCall]:
        entries = list(self._open.values())
        forgotten = [entry for entry in entries if not entry.work and entry.marker is None][:-_MOST_UNPOLLED]
        for entry in [entry for entry in entries if entry.has_finished()] + forgotten:
            self.close(entry)
        self._next_sweep = 2 * len(self._open)
        return list(self._open.values())
