"""A number for each sample, from its values or from its place in a dataset."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from harness.training.pieces import Array
from harness.training.rank.shards import as_array, bits_of, digest_bytes, shard_of
from harness.training.rank.tensors import tensors_in

_ODD = np.uint64(0x9E3779B97F4A7C15)
_MOST_ITEMS = 32  # of one container, when a dataset is looked through


def data_in(inputs: Any) -> list[torch.Tensor]:
    """The tensors that are not another model's result, and whose values can be read."""
    return [
        shard_of(each).values
        for each in tensors_in(inputs)
        if type(each) in (torch.Tensor, DTensor)
        and not (each.grad_fn or each.is_nested or each.is_meta or each.is_quantized)
        and each.layout is torch.strided
        and each.ndim
        and each.numel()
    ]


def by_values(tensors: list[torch.Tensor]) -> Array:
    """Over all the tensors that have as many samples as the first. Any other is part of every sample."""
    digests = np.zeros(len(tensors[0]) if tensors else 0, np.uint64)
    for tensor in filter(torch.numel, tensors):
        words = as_array(bits_of(tensor)).reshape(len(digests) if len(tensor) == len(digests) else 1, -1)
        weights = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
        digests = _mixed(digests + np.einsum("ij,j->i", words, weights, dtype=np.uint64, casting="unsafe"))
    return digests


def _mixed(numbers: Array) -> Array:
    for shift in 31, 29, 32:
        numbers = numbers * _ODD
        numbers ^= numbers >> np.uint64(shift)
    return numbers


def length_of(value: Any) -> int | None:
    with suppress(Exception):  # a dataset's `__len__` may refuse in any way
        return len(value) if isinstance(value, Sized) else None
    return None


def members_of(value: Any, depth: int = 4, name: str = "dataset") -> Iterator[tuple[str, Any]]:
    """It and what it holds, each with its path. No code of the program's runs."""
    yield name, value
    inside: list[tuple[str, Any]] = []
    if type(value) in (list, tuple):
        inside = [(f"[{index}]", each) for index, each in enumerate(value[:_MOST_ITEMS])]
    elif type(value) is dict:
        inside = [(f"[{key!r}]", each) for key, each in islice(value.items(), _MOST_ITEMS)]
    elif not isinstance(value, type | type(np) | torch.nn.Module):
        with suppress(TypeError):
            inside = [(f".{key}", each) for key, each in islice(vars(value).items(), _MOST_ITEMS)]
    for path, each in inside if depth else ():
        yield from members_of(each, depth - 1, name + path)


def fingerprint(dataset: Any, size: int) -> int | None:
    """Equal on ranks that have the same dataset, so that an index means the same sample on each.

    It is taken from whatever the dataset holds one of for each sample, such as paths or rows of a tensor.
    None if there is nothing of the kind, or if all its items are alike.
    """
    columns, places = [], []
    for _, value in members_of(dataset):
        if isinstance(value, str | PurePath):  # such as the folder in which this rank's files lie
            places.append(str(value))
        elif isinstance(value, list | tuple | torch.Tensor | np.ndarray) and length_of(value) == size:
            columns.append([_summary(value[index]) for index in range(0, size, size // _MOST_ITEMS + 1)])
    is_telling = any(
        2 * len(set(column)) > len(column) > 1 and column != _counting(size) for column in columns
    )
    return digest_bytes(repr((columns, places)).encode()) if is_telling else None


def _counting(size: int) -> list[str]:
    return [repr(index) for index in range(0, size, size // _MOST_ITEMS + 1)]


def _summary(item: Any) -> str:
    if isinstance(item, torch.Tensor):
        item = next((as_array(each) for each in data_in(item[None])), None)
    if isinstance(item, np.ndarray | np.generic):
        return repr(item.reshape(-1)[:: max(1, item.size // 64)].tolist()).strip("[]")
    if isinstance(item, Mapping | list | tuple):
        return repr(
            [_summary(each) for each in islice(item.values() if isinstance(item, Mapping) else item, 64)]
        )
    return repr(item) if isinstance(item, str | bytes | int | float) or hasattr(item, "__fspath__") else ""
