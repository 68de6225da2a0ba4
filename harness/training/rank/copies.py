"""Finds the copies of a model that no optimizer holds but that change as it trains, such as an EMA."""

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from harness._torch.training_wrappers import is_built
from harness._util import heap
from harness.training.keys import OUTSIDE, PREFIX, Key
from harness.training.rank.models import outermost
from harness.training.rank.parts import Part, contents_of
from harness.training.rank.shards import Shard, digest, shard_of
from harness.training.rank.step import Step
from harness.training.rank.tensors import Shards

_SEARCHED_STEPS = 4  # and then each power of 2, as a search goes through the whole heap
_OUR_REFERENCES = 3  # to a container: the list of them, the loop, and the call that counts
_NEAR = 0.5  # the cosine between weights and an average of them; gradients and their sums are not so near


class Copies:
    def __init__(self) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        self._containers: list[Any] = []  # lists and dicts, which allow no weak reference
        self._digests: dict[tuple[int, str], int] = {}

    def changed(self, step: Step, number: int) -> Shards:
        """Those that differ from the last step's. A second copy of `x` is named `x #2`."""
        parts = step.trained_parts()
        if number <= _SEARCHED_STEPS or number.bit_count() == 1:
            self._modules = list(map(weakref.ref, outermost(filter(is_built, heap.instances(nn.Module)))))
            self._containers = _containers_like(parts)
        self._containers = [each for each in self._containers if sys.getrefcount(each) > _OUR_REFERENCES]
        earlier, self._digests, copies = self._digests, {}, []
        for owner, shards in (*self._in_modules(step), *self._in_containers(parts)):
            now = {(id(owner), name): digest(shard.values) for name, shard in shards.items()}
            self._digests |= now
            if any(earlier.get(key, value) != value for key, value in now.items()):
                copies.append(shards)
        counts: Counter[str] = Counter()
        found = {}
        for shards in sorted(copies, key=_size):  # an order that every run and rank comes to by itself
            counts.update(shards.keys())
            for name, shard in shards.items():
                found[Key(OUTSIDE, f"{name} #{counts[name]}" if counts[name] > 1 else name)] = shard
        return found

    def _in_modules(self, step: Step) -> Iterator[tuple[object, dict[str, Shard]]]:
        taken = step.claimed | {id(each) for each in step.buffers().values()}
        known = [part for each in step.contents.values() for part in each.parts]
        taken |= {key for part in known for key in (id(part.holder), part.leaf)}
        for module in (module for each in self._modules if (module := each()) is not None):
            contents = contents_of(module)
            if parts := [part for part in contents.parts if id(part.holder) not in taken]:
                shards = {part.name: part.cut(part.holder) for part in parts if _has_data(part.holder)}
                buffers = {
                    name: each for name, each in contents.buffers.items() if name not in contents.caches
                }
                buffers = {name: each for name, each in buffers.items() if id(each) not in taken}
                yield (
                    module,
                    shards | {name: shard_of(each) for name, each in buffers.items() if _has_data(each)},
                )

    def _in_containers(self, parts: list[Part]) -> Iterator[tuple[object, dict[str, Shard]]]:
        for container in self._containers:
            pairs = _paired(parts, container)
            copies = [part.cut(copy) for part, copy in pairs]
            weights = [part.cut(part.holder) for part, _ in pairs]
            if _dot(weights, copies) > _NEAR * (_dot(weights, weights) * _dot(copies, copies)) ** 0.5:
                names = (PREFIX.sub("", part.name) for part, _ in pairs)
                yield container, dict(zip(names, copies, strict=True))


def _dot(first: list[Shard], second: list[Shard]) -> float:
    pairs = ((a.values, b.values.to(a.values.device)) for a, b in zip(first, second, strict=True))
    return sum(float((a.real.float() * b.real.float()).sum()) for a, b in pairs if a.shape == b.shape)


def _size(shards: dict[str, Shard]) -> float:
    return sum(shard.mark().norm for shard in shards.values())


def _has_data(tensor: torch.Tensor) -> bool:
    """FSDP frees the storage of what it has gathered."""
    values = shard_of(tensor).values
    return not values.is_meta and (values.is_quantized or values.untyped_storage().nbytes() > 0)


def _containers_like(parts: list[Part]) -> list[Any]:
    """The lists and dicts that hold a tensor for each trained parameter."""
    trained = [part for part in parts if part.holder.requires_grad and part.flat is None]
    if not trained:
        return []
    kind, shape = type(trained[0].holder.detach()), trained[0].holder.shape
    firsts = [each for each in heap.instances(kind) if type(each) is kind and not each.is_nested]
    firsts = [each for each in firsts if each.shape == shape and not each.requires_grad]
    found = [
        each for each in gc.get_referrers(*firsts) if isinstance(each, list | dict) and each is not firsts
    ]
    return [each for each in found if _paired(parts, each)]


def _paired(parts: list[Part], container: Any) -> list[tuple[Part, torch.Tensor]]:
    """Each trained parameter with its copy, in order. Buffers and frozen weights may lie between them."""
    trained = [part for part in parts if part.holder.requires_grad and part.flat is None]
    items = list(container.values() if isinstance(container, dict) else container)
    if not all(
        isinstance(each, torch.Tensor) and not each.is_nested and not each.requires_grad for each in items
    ):
        return []
    if isinstance(container, dict):
        by_name = {str(key).removeprefix("module."): each for key, each in container.items()}
        items = [by_name[part.name] for part in trained if part.name in by_name] or items
    left, pairs = iter(items), []
    for part in trained:
        copy = next((each for each in left if each.shape == part.holder.shape), None)
        if copy is None or not _has_data(copy):
            return []
        if shard_of(copy).values.data_ptr() == shard_of(part.holder).values.data_ptr() != 0:
            return []  # a state dict, which is no copy
        pairs.append((part, copy))
    return pairs
