"""Follows a rank's training, and hands each optimizer step to the audit and to the record."""

import functools
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from harness._torch import training_graph as graph
from harness._torch import training_taps as taps
from harness._util.frames import site_of
from harness.intercept.chain import Interceptor, Use
from harness.intercept.signatures import OPS
from harness.training import Request
from harness.training.keys import ROUNDED, UPDATED, WORKING, Key
from harness.training.rank import PROBES, tensors
from harness.training.rank.loaders import Loaders
from harness.training.rank.models import Models
from harness.training.rank.samples import Call, Samples
from harness.training.rank.shards import digest, has_values, shard_of
from harness.training.rank.step import Step, Work
from harness.training.rank.traffic import PASSING, SPREADING, SUMMING, Traffic
from harness.training.rank.writer import Writer
from harness.training.ranksets import Ranks
from harness.training.snapshot import Mark, Snapshot

_MOST_CALLS = 1024  # of one step
_ROUNDED_VALUES = 4096  # of a master copy


@dataclass
class _History:
    """Of one optimizer, or of one of the partitions that ZeRO hands to it in turn."""

    holds: set[int]
    backwards: int
    number: int = 0  # given at its first real step
    prefix: str = ""
    joins: int = 0
    join: object = None
    reductions: Counter[Ranks] = field(default_factory=Counter)


@dataclass
class _Open:
    """A step that is under way."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    history: _History
    starts_step: bool
    has_closure: bool
    weights: list[int] | None  # digests, if only a change in them would make the step a real one


class Observer(Interceptor):
    """It needs no process group. `rank` may be set later, as only a record's files go by it."""

    ops = tuple(
        name
        for name, (op, _) in OPS.items()
        if op in PASSING | SUMMING | SPREADING and hasattr(torch.ops.c10d, name)
    )

    def __init__(
        self,
        rank: int,
        audit: bool,
        record: Request | None,
        send: Callable[[object], None],
        report_bug: Callable[[object, Exception], None],
    ) -> None:
        self.rank, self.steps_taken = rank, 0
        self.on_step: Callable[[], None] | None = None  # called when a real step has been sent
        self._send, self._report_bug, self._pid = send if audit else None, report_bug, os.getpid()
        self._writer = Writer(record, send) if record else None
        self._models, self._traffic, self._work = Models(), Traffic(), Work(is_used=True)
        self._samples = Samples(record is not None, self._reached)
        self._loaders = loaders = Loaders(self._samples.drawn)
        self._events: dict[str, Callable[..., Any]] = {
            "call": self._entered,
            "backward": self._backward,
            "before_step": torch.no_grad()(self._before_step),
            "after_step": torch.no_grad()(self._after_step),
        }
        if audit:
            self._events |= {
                name: getattr(loaders, name) for name in ("indices", "batch", "reset", "sampler")
            }
        self._histories: weakref.WeakKeyDictionary[Any, list[_History]] = weakref.WeakKeyDictionary()
        self._optimizers = self._backwards = self._depth = 0
        self._stepped: set[int] = set()
        self._has_loose = False
        self._data_peers: Ranks = ()
        self._rounding = graph.Rounding()
        self._spent: dict[int, weakref.ref[torch.Tensor]] = {}  # whose gradients a step has used
        self._uncleared: dict[int, weakref.ref[torch.Tensor]] = {}  # and a later backward pass has found
        self._open: _Open | None = None
        self._marks: dict[Key, Mark] = {}

    def start(self) -> None:
        taps.install()
        self._loaders.open()
        taps.listener = self._hear

    def stop(self) -> None:
        taps.listener = None
        self._loaders.close()

    def _hear(self, event: str, *arguments: Any) -> Any:
        if os.getpid() != self._pid:
            return self._contained(self._loaders.fetch, *arguments) if event == "fetch" else None
        return self._contained(self._events[event], *arguments) if event in self._events else None

    def _contained(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """A bug here must not reach the program, and must not let the run pass either."""
        try:
            after = method(*arguments)
            return after and functools.partial(self._contained, after)
        except Exception as error:
            self.stop()
            self._report_bug(self, error)

    def call(self, use: Use, arguments: dict[str, Any]) -> None:
        waiting = [each for call in self._samples.awaiting_backward if (each := call.module()) is not None]
        self._traffic.add(use, arguments, self._depth > 0, waiting)

    def _fresh_work(self) -> Work:
        self._models.forget()
        if self._work.is_used and not self._depth:
            self._work, self._samples.frozen_epsilon = Work(), 0.0
            self._traffic.start_step()
        return self._work

    def _entered(self, module: nn.Module, inputs: Any) -> Any:
        if not taps.is_real_call() or (first := next(module.parameters(), None)) is None:
            return None
        self._fresh_work()
        return self._samples.entered(module, first, inputs)

    def _reached(self, call: Call) -> None:
        if not self._depth:  # the program has gone to autograd's engine itself, as Megatron may
            self._backwards += 1
        if len((work := self._work).calls) < _MOST_CALLS:
            work.calls.append(call)
        self._rounding.epsilon = max(self._rounding.epsilon, call.epsilon)

    def _backward(self, roots: Any, accumulates: bool) -> Any:
        if not self._depth:
            if not taps.is_real_call():
                return None
            self._fresh_work()
            self._backwards += 1
            self._rounding = graph.Rounding()
            self._samples.backward_began()
            spent, self._spent = self._uncleared | self._spent, {}
            self._uncleared = {key: each for key, each in spent.items() if _has_gradient(each())}
        work, leaves = self._work, graph.leaves_of(roots)
        parameters: dict[int, weakref.ref[torch.Tensor]] = {
            id(each): weakref.ref(each) for each in leaves if isinstance(each, nn.Parameter)
        }
        if not self._depth and (len(parameters) < len(leaves) or not all(map(graph.is_loss, roots))):
            self._traffic.is_stage = True
        if self._writer and self._writer.is_open:
            graph.add_rounding(self._rounding, roots)
        if accumulates:
            for earlier in {
                id(each): each for leaf in leaves if (each := work.leaves.get(id(leaf)))
            }.values():
                self._rounding.epsilon = max(self._rounding.epsilon, earlier.epsilon)
            work.leaves |= dict.fromkeys(map(id, leaves), self._rounding)
            work.parameters |= parameters
        if not self._depth:
            work.roundings.append(self._rounding)
        self._depth += 1
        return self._backward_ended

    def _backward_ended(self, _: object) -> None:
        self._depth -= 1

    def _history_of(self, optimizer: torch.optim.Optimizer, holds: set[int]) -> _History:
        histories = self._histories.setdefault(optimizer, [])
        if not (history := next((each for each in histories if each.holds & holds), None)):
            prefix = f"optimizer{self._optimizers + 1}." if self._has_loose else ""
            histories.append(history := _History(holds, backwards=0, prefix=prefix))
        history.holds = holds
        return history

    def _step(self, optimizer: torch.optim.Optimizer, current: _Open) -> Step:
        stepped = None
        if current.starts_step or not self._work.is_used:
            histories = (each for histories in self._histories.values() for each in histories if each.number)
            stepped = {key for each in histories for key in each.holds}
        return Step(optimizer, current.history.prefix, stepped, self._work, self._models)

    def _before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        self._open, held = None, tensors.held_by(optimizer)
        history = self._history_of(optimizer, set(map(id, held)))
        follows_backward = has_closure or self._backwards > history.backwards
        stands_still = all(group.get("lr", 1) == 0 for group in tensors.settings(optimizer))
        weights = None
        may_be_dummy = (stands_still and not has_closure) or not follows_backward
        if may_be_dummy and not any(map(_has_gradient, held)):
            if any(each.grad is not None for each in held):
                return  # zeros, only to have the optimizer make its state, as before a load
            weights = None if follows_backward else _digests(held)
        # Several optimizers make one step between them, until a parameter's turn comes again.
        starts_step = not self.steps_taken or bool(self._stepped & history.holds)
        if starts_step:
            self._models.forget()
        self._open = current = _Open(weakref.ref(optimizer), history, starts_step, has_closure, weights)
        self._marks, self._traffic.ops = {}, set()
        if self._writer:
            self._writer.begin(self.steps_taken + starts_step)
        if not self._send and not (self._writer and self._writer.is_open):
            return
        step = self._step(optimizer, current)
        self._take(tensors.weights(step.held + step.rest))
        if not has_closure:
            self._take_gradients(step)
        if self._writer and starts_step:
            self._writer.take_the_rest(step)

    def _take_gradients(self, step: Step) -> None:
        self._take(tensors.gradients(step.held))
        if self._send:
            parts = step.held + step.rest
            working = {
                Key(WORKING, part.name): shard_of(part.working) for part in parts if part.working is not None
            }
            shards = tensors.gradients(step.rest) | working
            for part in step.masters():
                first = part.cut(part.holder).values.reshape(-1)[:_ROUNDED_VALUES]
                shards[Key(ROUNDED, part.name)] = shard_of(first.real.bfloat16())
            self._marks |= {key: shard.mark() for key, shard in shards.items()}

    def _take(self, shards: tensors.Shards) -> None:
        if self._send:
            self._marks |= {key: shard.mark() for key, shard in shards.items()}
        if self._writer:
            self._writer.take(shards)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if (current := self._open) is None or current.optimizer() is not optimizer:
            return
        self._open, history = None, current.history
        if current.weights is not None and current.weights == _digests(tensors.held_by(optimizer)):
            return  # no backward pass, no gradient and no change
        is_new = not history.number
        self._optimizers += is_new
        history.number, history.backwards = history.number or self._optimizers, self._backwards
        if current.starts_step:
            self.steps_taken, self._stepped = self.steps_taken + 1, set()
        self._stepped |= history.holds
        if self._send or (self._writer and self._writer.is_open):
            step = self._step(optimizer, current)
            self._has_loose |= step.has_loose
            if current.has_closure or self._traffic.ops & SUMMING:  # the step itself made or reduced them
                self._take_gradients(step)
            self._take(tensors.optimizer_state(step.held, optimizer) | tensors.weights(step.held, UPDATED))
            if self._writer:
                self._writer.finish(
                    self.rank, history.number, step, self._traffic, self._samples.frozen_epsilon
                )
            if self._send:
                self._send(self._snapshot(step, history, is_new))
        self._work.is_used = True
        if self.on_step:
            self.on_step()

    def _snapshot(self, step: Step, history: _History, is_new: bool) -> Snapshot:
        traffic, work = self._traffic, step.work
        if step.join is not history.join:
            history.join, history.joins = step.join, history.joins + 1
        reductions, history.reductions = traffic.reductions - history.reductions, traffic.reductions.copy()
        self._data_peers = step.data_peers or self._data_peers
        roles = step.roles(traffic, self._uncleared.keys(), self._data_peers)
        self._spent |= {
            id(part.holder): weakref.ref(part.holder)
            for part in step.held + step.rest
            if not roles[part.name].claimed
        }
        drawn, draws_mislead = self._samples.take()
        fed = () if work.is_used else tuple(call.read for call in work.calls if call.count)
        return Snapshot(
            history.number,
            self.steps_taken,
            site_of(sys._getframe()),
            self._marks,
            roles,
            tensors.declared_settings(step.optimizer),
            family=step.family() if is_new else (),
            joins=history.joins,
            drawn=drawn,
            fed=fed,
            draws_mislead=draws_mislead,
            data_peers=step.data_peers,
            tensor_peers=step.tensor_peers,
            stage_peers=traffic.stage_peers,
            exchanges=frozenset(traffic.exchanges),
            reductions={} if self._depth else dict(reductions),  # within backward, they are still under way
            communicates=traffic.communicates,
            has_masters=any(key.kind == ROUNDED for key in self._marks),
            spreads_weights=bool(traffic.ops & SPREADING and not traffic.ops & SUMMING),
            probes={rule: probe() for rule, probe in PROBES.items()},
        )


def _has_gradient(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and has_values(tensor.grad)


def _digests(held: list[torch.Tensor]) -> list[int]:
    return [digest(shard_of(each).values) for each in held]
