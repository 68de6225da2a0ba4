"""Follows each pass of a DataLoader or a DistributedSampler, and names the samples that it gives."""

import json
import operator
import os
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, get_worker_info

from harness._torch.training_taps import Loading, loading_of
from harness._util.frames import site_of
from harness.training.rank import digests
from harness.training.rank.randomness import rng_digests
from harness.training.rank.shards import digest_bytes
from harness.training.snapshot import Epoch, Read

MOST_SAMPLES = 4096  # of one batch
_ORDER_KNOWN = 12  # indices, which two shuffles do not share by chance


@dataclass
class _Pass:
    epoch: Epoch
    fingerprint: int | None
    shuffles: bool | None  # None if only its indices can tell
    streams: int  # how many copies of an IterableDataset take turns
    ahead: deque[list[int] | None] = field(default_factory=deque)  # indices whose batch is yet to come
    first: list[int] = field(default_factory=list)
    batches: int = 0


@dataclass
class Draw:
    read: Read
    elements: int  # of its largest tensor
    evaluated: bool = False  # a model has seen it without gradients


class Loaders:
    def __init__(self, drawn: Callable[[Draw], None]) -> None:
        self._drawn, self._count = drawn, 0
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._from_workers: tuple[int, int] | None = None  # a pipe
        self._first_draws: dict[tuple[int, int, str, int, int], set[int]] = {}
        self._fetched = False

    def close(self) -> None:
        ends, self._from_workers = self._from_workers or (), None
        for end in ends:
            os.close(end)

    def open(self) -> None:
        self._from_workers = os.pipe()
        for end in self._from_workers:
            os.set_blocking(end, False)

    def reset(self, iterator: Any, _: object) -> None:
        self._passes.pop(iterator, None)

    def indices(self, iterator: Any, indices: Any) -> None:
        try:
            numbers = list(map(operator.index, indices if isinstance(indices, list) else [indices]))
        except TypeError:  # keys of another kind, or none at all
            numbers = None
        self._pass_of(iterator).ahead.append(numbers)

    def batch(self, iterator: Any, batch: Any) -> None:
        current = self._pass_of(iterator)
        if current.epoch.workers > 1 and current.batches <= 2 * current.epoch.workers:
            current.epoch = current.epoch._replace(same_rng=self._same_rng(current.epoch.dataset))
        self._give(current, current.ahead.popleft() if current.ahead else None, batch)

    def sampler(self, sampler: Any) -> Callable[[int], None]:
        current = self._begin(Loading(sampler.dataset, sampler, 0))
        return lambda index: self._give(current, [index], None)

    def _pass_of(self, iterator: Any) -> _Pass:
        if iterator not in self._passes:
            self._passes[iterator] = self._begin(loading_of(iterator))
        return self._passes[iterator]

    def _begin(self, loading: Loading) -> _Pass:
        self._count += 1
        dataset, sampler = loading.dataset, loading.sampler
        while not hasattr(sampler, "num_replicas") and (inner := _inside(sampler)) is not None:
            sampler = inner
        is_stream = isinstance(dataset, IterableDataset)
        size = None if is_stream else digests.length_of(dataset)
        epoch = Epoch(self._count, id(dataset), size, site_of(sys._getframe()), workers=loading.workers)
        if getattr(sampler, "num_replicas", 1) != 1 and type(share := getattr(sampler, "rank", None)) is int:
            epoch = epoch._replace(share=share)
        if type(sampler).__iter__ is DistributedSampler.__iter__:
            order = f"seed={sampler.seed}, epoch={sampler.epoch}" if sampler.shuffle else "shuffle=False"
            epoch = epoch._replace(
                split=f"num_replicas={sampler.num_replicas}, {order}",
                order=sampler.seed + sampler.epoch if sampler.shuffle else None,
            )
        if size and not getattr(sampler, "replacement", False):
            epoch = epoch._replace(length=min(digests.length_of(sampler) or 0, size) or None)
        shuffles = None if hasattr(sampler, "set_epoch") else isinstance(sampler, RandomSampler)
        fingerprint = digests.fingerprint(dataset, size) if size else None
        return _Pass(epoch, fingerprint, getattr(sampler, "shuffle", shuffles), loading.workers * is_stream)

    def _give(self, current: _Pass, indices: list[int] | None, batch: Any) -> None:
        if indices and len(current.first) < _ORDER_KNOWN and current.epoch.split is None:
            first = current.first = [*current.first, *indices][:_ORDER_KNOWN]
            if len(first) == _ORDER_KNOWN and current.shuffles is not False and first != sorted(first):
                current.epoch = current.epoch._replace(order=tuple(first))
        tensors = digests.data_in(batch)
        if indices and current.fingerprint is not None:
            samples = [current.fingerprint + index for index in indices]
        else:
            samples = digests.by_values(tensors).tolist()
        worker = current.batches % current.streams if current.streams > 1 else None
        current.batches += 1
        epoch = current.epoch
        read = Read(tuple(samples[:MOST_SAMPLES]), epoch.site, (epoch.site, epoch.size), epoch, worker=worker)
        self._drawn(Draw(read, max(map(torch.numel, tensors), default=0)))

    def fetch(self, dataset: Any) -> Callable[[Any], None] | None:
        """In a forked worker: tell the rank which generators its first batch drew from."""
        if self._fetched or not self._from_workers or (worker := get_worker_info()) is None:
            return None
        self._fetched, before, pipe = True, _generators(dataset), self._from_workers[1]

        def tell(_: Any) -> None:
            for name, after in _generators(dataset).items():
                if before.get(name, after) != after:
                    line = [worker.id, id(dataset), worker.seed - worker.id, name, before[name], after]
                    with suppress(OSError):
                        os.write(pipe, f"{json.dumps(line)}\n".encode())

        return tell

    def _same_rng(self, dataset: int) -> str | None:
        assert self._from_workers
        with suppress(BlockingIOError):
            for line in os.read(self._from_workers[0], 2**20).splitlines():
                worker, *draw = json.loads(line)
                self._first_draws.setdefault(tuple(draw), set()).add(worker)
        shared = (draw for draw, workers in self._first_draws.items() if len(workers) > 1)
        return next((name for owner, _, name, _, _ in shared if owner == dataset), None)


def _inside(sampler: Any) -> Any:
    """The sampler that a batch sampler wraps."""
    inner = getattr(sampler, "sampler", None)
    return getattr(sampler, "batch_sampler", None) if inner is None else inner


def _generators(dataset: Any) -> dict[str, int]:
    found = {f"{name}'s global generator": state for name, state in rng_digests(on_gpu=False).items()}
    for name, value in digests.members_of(dataset):
        state: Any = None
        if isinstance(value, torch.Generator) and value.device.type == "cpu":
            state = value.get_state().tolist()
        elif isinstance(value, np.random.Generator):
            state = value.bit_generator.state
        elif isinstance(value, np.random.RandomState):
            state = [np.asarray(each).tolist() for each in value.get_state()]
        elif type(value) is random.Random:
            state = value.getstate()
        if state:
            found[name] = digest_bytes(repr(state).encode())
    return found
