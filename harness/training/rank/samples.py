"""What the program draws from its loaders and feeds its models. Only what a backward pass reaches counts."""

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from harness._torch import training_taps as taps
from harness._torch.training_graph import nodes_of
from harness._util.frames import site_of
from harness.training.rank import digests
from harness.training.rank.loaders import MOST_SAMPLES, Draw
from harness.training.rank.randomness import rng_digests, rng_states
from harness.training.rank.shards import digest
from harness.training.rank.tensors import epsilon_of, tensors_in
from harness.training.snapshot import Epoch, Read

_MOST_READS = 1024  # of one step
_RESULT_VALUES = 1024
_SLICE = 0.75  # of a batch. Cutting off a sequence's last token leaves more, and a rank's share leaves less.


@dataclass
class Call:
    """An outermost call of a module."""

    module: weakref.ref[nn.Module]
    read: Read
    count: int  # of samples
    total: int  # of their digests, which no order or split of the samples changes
    takes_activations: bool
    rng: dict[str, int]
    epsilon: float = 0.0
    draws: list[Draw] = field(default_factory=list)
    is_counted: bool = False


class Samples:
    def __init__(self, for_record: bool, reached: Callable[[Call], None]) -> None:
        self._for_record, self._reached = for_record, reached
        self._waiting: deque[Draw] = deque(maxlen=_MOST_READS)  # for a call that trains on them
        self._drawn: deque[Draw] = deque(maxlen=_MOST_READS)
        self._epoch: Epoch | None = None
        self._largest = 0, 0  # the elements and the samples of any one input since the last step
        self.awaiting_backward: deque[Call] = deque(maxlen=_MOST_READS)
        self.frozen_epsilon = 0.0  # of the models that ran without gradients

    def drawn(self, draw: Draw) -> None:
        if self._waiting and self._waiting[0].evaluated:  # the loop has gone on without training on them
            self._waiting.clear()
            self._largest = 0, 0
        self._waiting.append(draw)

    def entered(self, module: nn.Module, first: torch.Tensor, inputs: Any) -> Callable[[Any], None]:
        data, call = digests.data_in(inputs), None
        elements, count = max(map(torch.numel, data), default=0), len(data[0]) if data else 0
        self._largest = max(self._largest[0], elements), max(self._largest[1], count)
        if torch.is_grad_enabled():
            samples = digests.by_values(data)
            source = type(module).__name__, None if nn.parameter.is_lazy(first) else first.shape[1:].numel()
            read = Read(tuple(samples[:MOST_SAMPLES].tolist()), site_of(sys._getframe()), source)
            takes_activations = any(each.requires_grad for each in tensors_in(inputs))
            rng = rng_digests() if self._for_record else {}
            call = Call(weakref.ref(module), read, count, int(samples.sum()), takes_activations, rng)
        return functools.partial(self._left, call, call and rng_states())

    def _left(self, call: Call | None, rng: object, result: Any) -> None:
        autocast = {
            torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
        }
        epsilon = epsilon_of(taps.this_thread.dtypes | autocast)
        if call is None or not (nodes := nodes_of(tensors_in(result))):
            self.frozen_epsilon = max(self.frozen_epsilon, epsilon)
            for draw in self._waiting:
                draw.evaluated = True
            return
        call.epsilon, call.draws = epsilon, self._take_waiting()
        call.read = call.read._replace(
            epoch=self._epoch, result=_digest(result) if rng == rng_states() else None
        )
        self.awaiting_backward.append(call)
        for node in nodes:
            node.register_prehook(lambda _: self._count(call))

    def _take_waiting(self) -> list[Draw]:
        draws = [self._waiting.popleft() for _ in range(len(self._waiting))]
        self._epoch = draws[-1].read.epoch if draws else self._epoch
        return draws

    def _count(self, call: Call) -> None:
        if not call.is_counted:
            call.is_counted = True
            self._drawn += call.draws
            self._reached(call)

    def backward_began(self) -> None:
        """Compiled code, or a model that is no module, trains on a batch with no call that can be seen."""
        if not self.awaiting_backward:
            self._drawn += self._take_waiting()
        self.awaiting_backward.clear()

    def take(self) -> tuple[tuple[Read, ...], bool]:
        """What was drawn for this step, and whether it misleads as to what the models were fed."""
        draws = [self._drawn.popleft() for _ in range(len(self._drawn))]
        (elements, count), self._largest = self._largest, (0, 0)
        is_sliced = count > 0 and any(
            elements < _SLICE * draw.elements if draw.elements else count < len(draw.read.samples)
            for draw in draws
        )
        # Bare indices, or a prompt that is repeated on purpose, stand for samples that the loop makes.
        are_seeds = any(0 < draw.elements <= len(draw.read.samples) < elements for draw in draws)
        repeats = any(len(set(draw.read.samples)) < len(draw.read.samples) for draw in draws)
        return tuple(draw.read for draw in draws), is_sliced or are_seeds or repeats


def _digest(result: Any) -> int | None:
    found = next((each for each in tensors_in(result) if each.grad_fn), None)
    if (
        found is None
        or type(found) is not torch.Tensor
        or found.is_nested
        or found.layout is not torch.strided
    ):
        return None
    values = found.detach()
    while values.ndim > 1 and values.numel() > _RESULT_VALUES:
        values = values[0]
    return None if values.is_meta else digest(values.reshape(-1)[:_RESULT_VALUES])
