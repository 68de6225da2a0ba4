"""Notes the calls that Flight Recorder does not. It takes no lock, and keeps no tensor."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist

from harness._util.calls import POINT_TO_POINT, compact
from harness.hangs.dumps.history import CallSequence, End, History, Shape
from harness.hangs.rank import patterns
from harness.intercept import tap
from harness.intercept.chain import After, Interceptor, Use
from harness.intercept.signatures import OPS

_KEPT = 256  # calls of each lane


class Journal(Interceptor):
    def __init__(self, recorded: Collection[str]) -> None:
        """`recorded` names the backends whose collectives Flight Recorder has."""
        self._recorded, self.has_failed, self.count = recorded, False, 0
        available = "gloo,nccl" if dist.is_nccl_available() else "gloo"
        in_use = dist.get_backend_config() if dist.is_initialized() else available
        needs_all = any(name in in_use and name not in recorded for name in ("gloo", "nccl"))
        self.ops = [
            name
            for name, (op, _) in OPS.items()
            if (needs_all or op in POINT_TO_POINT) and hasattr(torch.ops.c10d, name)
        ]
        self._lanes: dict[str, deque[list[Any]]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._positions: dict[str, itertools.count[int]] = defaultdict(lambda: itertools.count(1))
        self.awaited = weakref.WeakSet[dist.Work]()
        self.awaits_a_future = False

    def call(self, use: Use, arguments: dict[str, Any]) -> After:
        is_gloo_message = use.signature.op in POINT_TO_POINT and not use.transport.queues
        if use.transport.name in self._recorded and not is_gloo_message:
            return None
        call = patterns.of_call(use, use.group.label, False)[0]
        self.count += 1
        self._lanes[call.lane].append(entry := [call, next(self._positions[call.lane]), self.count, None])
        if not use.transport.queues:
            return None

        def queued(result: object) -> None:
            work: Any = tap.work_in(result)
            entry[3] = work and work.get_future_result()  # which, unlike the Work, has no tensors

        return queued

    def wait(self, work: dist.Work, timeout: float | None) -> None:
        self.awaited.add(work)

    def wait_for_future(self) -> After:
        self.awaits_a_future = True
        return lambda result: setattr(self, "awaits_a_future", False)

    def broke(self, error: Exception) -> None:
        self.has_failed = True

    def add_to(self, history: History) -> None:
        """Its calls are numbered after those that the history has, as their order among them is not known."""
        offset = history.newest
        for key, kept in self._lanes.copy().items():
            for call, position, number, future in kept.copy():
                if key not in history.lanes:
                    history.lanes[key] = CallSequence(
                        call.group, compact(call.members), call.queued, position
                    )
                end = End.UNKNOWN if future is None else End.FINISHED if future.done() else End.UNFINISHED
                history.lanes[key].add(
                    Shape(call.op, call.terms, call.site, call.needs_all), offset + number, end
                )
