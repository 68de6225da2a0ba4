"""What one rank holds of a tensor, noted without a collective, so that looking changes nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.tensor import DTensor

from harness.clipping import local, without_partial_sums

Array = NDArray[Any]
Box = tuple[tuple[int, int], ...]


class Key(NamedTuple):
    kind: str
    """`weight`, `buffer`, `gradient`, `clipped gradient`, or `optimizer state NAME`."""
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {'' if self.kind in ('weight', 'buffer') else 'of '}{self.name}"


class Piece(NamedTuple):
    values: Array
    dtype: torch.dtype
    shape: tuple[int, ...]
    """Of the whole tensor."""
    box: Box
    """Where the values start and stop along each of its axes."""

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*span) for span in self.box)

    def same_bits(self, values: Array) -> bool:
        return self.values.shape == values.shape and self.values.tobytes() == values.tobytes()


Pieces = dict[Key, Piece]


def as_array(tensor: torch.Tensor) -> Array:
    exact = tensor.detach().float() if tensor.dtype == torch.bfloat16 else tensor.detach()  # numpy lacks it
    return exact.to_dense().to("cpu", copy=True).numpy()  # numpy would pin the storage that FSDP must free


def piece_of(tensor: torch.Tensor) -> Piece:
    tensor = without_partial_sums(tensor.detach())
    return Piece(as_array(local(tensor)), tensor.dtype, tuple(tensor.shape), box_of(tensor))


def splits_of(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Each (mesh axis, tensor axis) of a split, in the order made. FSDP's strided one comes after TP's."""
    placements: Sequence[Any] = tensor.placements if isinstance(tensor, DTensor) else ()
    found = [(axis, placement) for axis, placement in enumerate(placements) if hasattr(placement, "dim")]
    found.sort(key=lambda pair: hasattr(pair[1], "split_factor"))
    return [(axis, placement.dim) for axis, placement in found]


def box_of(tensor: Any) -> Box:
    box = [(0, size) for size in tensor.shape]
    for axis, dim in splits_of(tensor):
        start, stop = box[dim]
        chunk = -((start - stop) // tensor.device_mesh.size(axis))
        first = min(start + chunk * tensor.device_mesh.get_coordinate()[axis], stop)
        box[dim] = first, min(first + chunk, stop)
    return tuple(box)


def assemble(by_rank: Sequence[Pieces]) -> dict[Key, Array]:
    """Whole tensors from the ranks' pieces. Where replicas differ, the lowest rank's stands."""
    whole: dict[Key, Array] = {}
    for pieces in reversed(by_rank):
        for key, piece in pieces.items():
            whole.setdefault(key, np.zeros(piece.shape, piece.values.dtype))[piece.slices] = piece.values
    return whole
