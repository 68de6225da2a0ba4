"""What the program feeds its models. Only a call that a backward pass reaches counts as training."""

import dataclasses
import functools
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DistributedSampler

from harness._util.frames import site_of
from harness.training.pieces import Array
from harness.training.rank.randomness import generator_digests
from harness.training.rank.shards import as_array, bits_of, shard_of
from harness.training.snapshot import Epoch, Feed

_MOST_ROWS, _MOST_CALLS, _MOST_DATASETS = 4096, 1024, 16
_KINKS = re.compile("Relu|relu|Threshold|Hard|Clamp|Abs|Max[^i]|Amax|Topk|Selu|Compiled|CheckpointFunction")
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Call:
    module: weakref.ref[nn.Module]
    feed: Feed
    row_count: int
    row_sum: int  # of the rows' digests, which no order or split of the rows changes
    generators: dict[str, int]
    counted: bool = False


@dataclass
class _Pass:
    """Stands in for a sampler's iterator, to see when it is drawn from."""

    indices: Iterator[Any]
    epoch: Epoch
    feeds: "Feeds"
    left: int
    drawn_at: int = 0

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        index = next(self.indices)
        self.left, self.drawn_at = self.left - 1, self.feeds.tick()
        return index

    def __reduce__(self) -> Any:
        return self.indices.__reduce__()


class Feeds:
    def __init__(self, for_record: bool) -> None:
        self._for_record = for_record
        self.has_kinks = False
        self._clock = self._loader_passes = 0
        self._passes: dict[int, _Pass] = {}  # the latest over each dataset
        self._last_called: dict[int, tuple[weakref.ref[nn.Module], int]] = {}
        self._calls: deque[Call] = deque(maxlen=_MOST_CALLS)
        self._trained: dict[int, weakref.ref[nn.Module]] = {}

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def loader_started(self) -> None:
        self._loader_passes += 1

    def sampler_started(self, sampler: DistributedSampler[Any], indices: Iterator[Any]) -> Iterator[Any]:
        dataset: Any = sampler.dataset
        seed = sampler.seed if sampler.shuffle else None
        shares = len(dataset), sampler.num_replicas, sampler.rank
        epoch = Epoch(self.tick(), id(dataset), *shares, seed, sampler.epoch, False, site_of(sys._getframe()))
        self._passes.pop(id(dataset), None)
        if len(self._passes) >= _MOST_DATASETS:
            del self._passes[next(iter(self._passes))]
        self._passes[id(dataset)] = _Pass(indices, epoch, self, sampler.num_samples)
        return self._passes[id(dataset)]

    def entered(self, module: nn.Module, inputs: Any) -> Callable[[Any], None] | None:
        if _is_not_a_real_call() or (first := next(module.parameters(), None)) is None:
            return None
        epochs = self._drawn_for(module)
        if not torch.is_grad_enabled():
            return None
        rows = row_digests(inputs)
        callee = f"{type(module).__name__}{list(first.shape) if not nn.parameter.is_lazy(first) else ''}"
        feed = Feed(
            tuple(rows[:_MOST_ROWS].tolist()), callee, self._loader_passes, epochs, site_of(sys._getframe())
        )
        generators = generator_digests() if self._for_record else {}
        call = Call(weakref.ref(module), feed, len(rows), int(rows.sum()), generators)
        return functools.partial(self._await_backward, call)

    def _drawn_for(self, module: nn.Module) -> tuple[Epoch, ...]:
        """The passes that have given rows since this module's last call. An evaluation uses up its own."""
        key = id(module)
        reference, since = self._last_called.get(key) or (
            weakref.ref(module, lambda _: self._last_called.pop(key, None)),
            0,
        )
        self._last_called[key] = reference, self.tick()
        drawn = [each for each in self._passes.values() if each.drawn_at > since]
        return tuple(each.epoch._replace(finished=each.left <= 0) for each in drawn)

    def _await_backward(self, call: Call, result: Any) -> None:
        # A view's own node is dropped if the view is then changed in place.
        results = [each for tensor in tensors_in(result) for each in (tensor, tensor._base)]
        nodes = [tensor.grad_fn for tensor in results if tensor is not None and tensor.grad_fn]
        self.has_kinks = self.has_kinks or (self._for_record and _has_kinks(nodes))
        for node in nodes:
            node.register_prehook(lambda _: self._count(call))

    def _count(self, call: Call) -> None:
        if not call.counted:
            call.counted = True
            self._calls.append(call)
            self._trained[id(call.module())] = call.module

    def take(self) -> list[Call]:
        """The training calls since the last step."""
        return [self._calls.popleft() for _ in range(len(self._calls))]

    def trained(self) -> list[nn.Module]:
        self._trained = {key: module for key, module in self._trained.items() if module() is not None}
        return [module for each in self._trained.values() if (module := each()) is not None]


def _has_kinks(nodes: list[Any]) -> bool:
    """Whether a rounding can tip a gradient from one side of a corner to the other."""
    waiting, seen = list(nodes), set(nodes)
    while waiting:
        if _KINKS.search((node := waiting.pop()).name()):
            return True
        waiting += (found := {each for each, _ in node.next_functions if each} - seen)
        seen |= found
    return False


def _is_not_a_real_call() -> bool:
    return bool(
        torch._C._current_graph_task_id() >= 0  # activation checkpointing repeats it
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.jit.is_tracing()
        or torch.compiler.is_compiling()
        or is_capturing()
    )


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def tensors_in(value: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, depth - 1)
    elif depth and isinstance(value, Mapping):
        yield from tensors_in([value[key] for key in sorted(value, key=str)], depth)
    elif depth and (dataclasses.is_dataclass(value) or isinstance(value, torch.distributions.Distribution)):
        yield from tensors_in(getattr(value, "__dict__", None), depth)


def _is_data(tensor: torch.Tensor) -> bool:
    """Not another model's result, and with values that can be read."""
    if type(tensor) not in (torch.Tensor, DTensor) or tensor.grad_fn or tensor.is_nested or tensor.is_meta:
        return False
    return (
        tensor.layout is torch.strided and not tensor.is_quantized and tensor.ndim > 0 and tensor.numel() > 0
    )


def row_digests(inputs: Any) -> Array:
    """One number for each row, over all the tensors that have as many rows as the first."""
    tensors = [shard_of(tensor).values for tensor in tensors_in(inputs) if _is_data(tensor)]
    digests = np.zeros(len(tensors[0]) if tensors else 0, np.uint64)
    for tensor in tensors:
        if not tensor.numel():
            continue
        rows = len(digests) if len(tensor) == len(digests) else 1  # else it is part of every row
        words = as_array(bits_of(tensor)).reshape(rows, -1)
        weights = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
        digests = _mixed(digests + np.einsum("ij,j->i", words, weights, dtype=np.uint64, casting="unsafe"))
    return digests


def _mixed(numbers: Array) -> Array:
    for shift in 31, 29, 32:
        numbers = numbers * _ODD
        numbers ^= numbers >> np.uint64(shift)
    return numbers
