"""Follows a rank's optimizer steps, and hands each to the audit and to the record."""

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from harness._util.frames import site_of
from harness.intercept import module_calls
from harness.intercept.chain import Interceptor, Use
from harness.intercept.signatures import OPS
from harness.training import Request
from harness.training.pieces import UPDATED, Key
from harness.training.rank import taps, tensors
from harness.training.rank.feeds import Call, Feeds, is_capturing
from harness.training.rank.models import Models, held_by, trained_by
from harness.training.rank.step import Step
from harness.training.rank.writer import Writer
from harness.training.snapshot import Fault, Mark, Snapshot

_PASSING, _SUMMING = {"send", "recv", "all_to_all"}, {"all_reduce", "reduce", "reduce_scatter"}
_SPREADING = {"all_gather", "broadcast"}


@dataclass
class _Lane:
    """What is remembered of one optimizer."""

    number: int
    steps: int = 0
    joins: int = 0
    join: object = None
    holds: list[int] = field(default_factory=list)
    models: list[weakref.ref[nn.Module]] = field(default_factory=list)


def _contained(method: Callable[..., Any]) -> Callable[..., Any]:
    """A bug here must not reach the program, and must not let the run pass either."""

    @functools.wraps(method)
    def contained(observer: "Observer", *args: Any) -> Any:
        try:
            return method(observer, *args) if os.getpid() == observer.pid else None
        except Exception as error:
            observer.stop()
            observer.report_bug(observer, error)

    return contained


class Observer(Interceptor):
    ops = tuple(
        name
        for name, (op, _) in OPS.items()
        if op in _PASSING | _SUMMING | _SPREADING and hasattr(torch.ops.c10d, name)
    )

    def __init__(
        self,
        rank: int,
        audit: bool,
        record: Request | None,
        send: Callable[[object], None],
        report_bug: Callable[[object, Exception], None],
    ) -> None:
        self._send = send if audit else None
        self._writer = Writer(record, rank, send) if record else None
        self.report_bug, self.pid = report_bug, os.getpid()
        self.feeds, self._models = Feeds(for_record=record is not None), Models()
        self._lanes: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Lane] = weakref.WeakKeyDictionary()
        self._lane_numbers = itertools.count(1)
        self._step_number, self._stepped = 1, set[int]()
        self._passes_activations = self._gathers_in_forward = False
        self._ops: set[str] = set()  # the collectives since the latest step began
        self._open: weakref.ref[torch.optim.Optimizer] | None = None
        self._marks: dict[Key, Mark] = {}
        self._late_gradients = False
        self._calls: list[Call] = []
        self._faults: tuple[Fault, ...] = ()

    def start(self) -> None:
        taps.install()
        module_calls.dtypes.clear()
        module_calls.listener = self

    def stop(self) -> None:
        module_calls.listener = None

    def call(self, use: Use, arguments: dict[str, Any]) -> None:
        dtype = getattr(torch, str(dict(use.signature.terms).get("dtype")), None)
        if dtype is None or not dtype.is_floating_point:
            return
        op = use.signature.op
        self._ops.add(op)
        self._passes_activations |= op in _PASSING
        self._gathers_in_forward |= module_calls.this_thread.inside and op != "broadcast"
        module_calls.dtypes.add(dtype)

    @_contained
    def entered(self, module: nn.Module, inputs: Any) -> Any:
        after = self.feeds.entered(module, inputs)
        return after and functools.partial(self._left, after)

    @_contained
    def _left(self, after: Callable[[Any], None], result: Any) -> None:
        after(result)

    @_contained
    @torch.no_grad()
    def before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        if is_capturing():
            return
        step = self._step_of(optimizer)
        # Several optimizers make one step between them, until a parameter's turn comes again.
        if self._stepped & (holds := set(self._lanes[optimizer].holds)):
            self._step_number, self._stepped = self._step_number + 1, set()
        self._stepped |= holds
        self._open, self._marks, self._ops = weakref.ref(optimizer), {}, set()
        self._late_gradients = has_closure
        if self._writer:
            self._writer.begin(self._step_number)
        self._take(tensors.weights(step.parts))
        if not has_closure:
            self._take_backward(step)

    @_contained
    @torch.no_grad()
    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._open is None or self._open() is not optimizer:
            return
        self._open = None
        step, lane = self._step_of(optimizer), self._lanes[optimizer]
        if self._late_gradients:
            self._take_backward(step)
        elif self._ops & _SUMMING:  # the optimizer reduces them itself
            self._take(tensors.gradients(step.held))
        self._take(tensors.optimizer_state(step.held, optimizer) | tensors.weights(step.held, UPDATED))
        if self._writer:
            self._writer.finish(lane.number, step, self._calls, self.feeds.has_kinks)
        if self._send:
            self._send(self._note(step, lane))

    def _take_backward(self, step: Step) -> None:
        self._calls = self.feeds.take()
        called = {id(module): module for call in self._calls if (module := call.module()) is not None}
        self._faults = tuple(step.faults(list(called.values()))) if self._send else ()
        self._take(tensors.gradients(step.held))

    def _take(self, shards: tensors.Shards) -> None:
        if self._send:
            self._marks |= {key: shard.mark() for key, shard in shards.items()}
        if self._writer:
            self._writer.take(shards)

    def _step_of(self, optimizer: torch.optim.Optimizer) -> Step:
        if optimizer not in self._lanes:
            self._lanes[optimizer] = _Lane(next(self._lane_numbers))
        lane, held = self._lanes[optimizer], held_by(optimizer)
        models = [model for each in lane.models if (model := each()) is not None]
        if lane.holds != (holds := list(map(id, held))) or len(models) < len(lane.models):
            models = trained_by(held, self.feeds.trained())
            lane.holds, lane.models = holds, list(map(weakref.ref, models))
        return Step(optimizer, lane.number, models, self._models)

    def _note(self, step: Step, lane: _Lane) -> Snapshot:
        join = next((layout.join for layout in step.layouts.values() if layout.join), None)
        if join is not lane.join:  # ranks may have taken different numbers of steps in the last block
            lane.join, lane.joins, lane.steps = join, lane.joins + 1, 0
        lane.steps += 1
        return Snapshot(
            (lane.number, lane.joins),
            lane.steps,
            self._step_number,
            site_of(sys._getframe()),
            self._marks,
            step.roles(),
            tensors.settings(step.optimizer),
            tuple(call.feed for call in self._calls),
            step.data_peers,
            step.tensor_peers,
            self._passes_activations,
            self._gathers_in_forward and not any(part.peers for part in step.parts),
            bool(self._ops & _SPREADING and not self._ops & _SUMMING),
            self._faults,
        )
