"""Finds the weights and buffers that `to_empty` made, and that nothing filled in afterwards."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from harness._torch.patches.training import EMPTY_LIKE
from harness.training.rank import tensors
from harness.training.rank.parts import contents_of
from harness.training.rank.shards import bits_of, shard_of

_FIX = (
    "to_empty leaves memory as it finds it. Compute it again afterwards, as a rotary embedding's inv_freq "
    "must be. A checkpoint does not hold a buffer that is not persistent."
)


def _marked(tensor: torch.Tensor) -> torch.Tensor:
    """Floats become a NaN that no arithmetic gives."""
    values = shard_of(tensor).values
    if values.numel() and not values.is_meta:
        flat = values.as_strided([values.numel()], [1])  # it is dense, in whatever order
        flat.view(torch.uint8).fill_(0xFF if values.is_floating_point() else 0xA5)
    return tensor


def marking_new_memory() -> AbstractContextManager[Any]:
    real = torch.empty_like

    def empty_like(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        made = real(input, *args, **kwargs)
        by_to_empty = sys._getframe(1).f_globals.get("__name__") == torch.nn.Module.__module__
        return _marked(made) if (by_to_empty or input.is_meta) and made.layout is torch.strided else made

    return mock.patch.object(*EMPTY_LIKE.locate(), empty_like)


def unset_problems(model: torch.nn.Module) -> Iterator[str]:
    layout = contents_of(model)
    named = {f"buffer {name}": shard_of(buffer) for name, buffer in layout.buffers.items()}
    named |= {f"weight {key.name}": shard for key, shard in tensors.weights(layout.parts).items()}
    for name, shard in named.items():
        if not shard.values.is_meta and shard.values.numel():
            left = bits_of(shard.values) == bits_of(_marked(shard.values.new_empty(1)))[0]
            # A small integer may be the mark by chance.
            if (
                left.any()
                if shard.values.is_floating_point() or shard.values.element_size() > 2
                else left.all()
            ):
                yield f"{'The' if left.all() else 'Part of the'} {name} was never initialised. {_FIX}"
