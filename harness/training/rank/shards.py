"""A rank's share of a tensor, and the digest or the copy that is made of it."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from harness._torch.training_wrappers import local_tensor
from harness.training.pieces import Array, Box, Piece
from harness.training.snapshot import Mark

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FOLD = 2039  # odd, or a change to every sign or exponent would wrap round to nothing
_HEAD = 32  # values, which are enough to tell a constant tensor


class Shard(NamedTuple):
    """Like a `Piece`, but its values are the live ones."""

    values: torch.Tensor
    shape: tuple[int, ...]
    box: Box
    term: tuple[int, ...] = ()
    block: Box = ()

    def piece(self) -> Piece:
        return Piece(as_array(self.values), str(self.values.dtype), *self[1:])

    def mark(self) -> Mark:
        values, place = self.values, self[1:]
        if not values.is_floating_point() or values.element_size() == 1:
            norm, epsilon = values.to(torch.complex64).norm(), 0.0
        else:
            norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
            epsilon = torch.finfo(values.dtype).eps
        folded = _folded(values)
        varies = len(set(folded[:_HEAD].tolist())) > 1
        return Mark(place, digest_bytes(folded.tobytes()), float(norm), epsilon, varies)


def shard_of(tensor: torch.Tensor) -> Shard:
    if not isinstance(tensor, DTensor):
        values = _plain(tensor)
        return Shard(values, tuple(values.shape), box_of(values))
    values, term, mesh = _plain(local_tensor(tensor)), [], tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            term.append(mesh.get_local_rank(axis))
            values = values / mesh.size(axis) if getattr(placement, "reduce_op", "") == "avg" else values
    box = box_of(tensor)
    if tuple(values.shape) != tuple(stop - start for start, stop in box):  # split unevenly, by hand
        return Shard(values, tuple(values.shape), box_of(values), tuple(mesh.get_coordinate() or ()))
    return Shard(values, tuple(tensor.shape), box, tuple(term))


def _plain(tensor: Any) -> torch.Tensor:
    while hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as a quantised weight
        waits = hasattr(tensor, "trigger_wait")
        tensor = tensor.trigger_wait() if waits else getattr(tensor, tensor.__tensor_flatten__()[0][0])
    plain: torch.Tensor = tensor.detach()
    return plain if plain.layout is torch.strided else plain.to_dense()


def splits_of(tensor: Any) -> list[tuple[int, int]]:
    """Each (mesh axis, tensor axis) of a split, in the order made. FSDP's strided one comes after TP's."""
    placements: Sequence[Any] = getattr(tensor, "placements", ())
    found = [(axis, placement) for axis, placement in enumerate(placements) if hasattr(placement, "dim")]
    found.sort(key=lambda pair: hasattr(pair[1], "split_factor"))
    return [(axis, placement.dim) for axis, placement in found]


def box_of(tensor: Any) -> Box:
    """This rank's part of a tensor, or of the one that a DTensor's spec describes."""
    box = [(0, size) for size in tensor.shape]
    for axis, dim in splits_of(tensor):
        start, stop = box[dim]
        chunk = -((start - stop) // tensor.device_mesh.size(axis))
        first = min(start + chunk * (tensor.device_mesh.get_coordinate() or [0] * (axis + 1))[axis], stop)
        box[dim] = first, min(first + chunk, stop)
    return tuple(box)


def as_array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().to_dense().to("cpu", copy=True)  # numpy would pin the storage that FSDP frees
    lacking = tensor.is_floating_point() and tensor.element_size() <= 2 and tensor.dtype != torch.float16
    return (tensor.float() if lacking else tensor).resolve_conj().numpy()


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements as integers, in one row."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.contiguous().view(-1).view(_INTEGERS[real.element_size()])


def _folded(tensor: torch.Tensor) -> Array:
    """Its bits. A large tensor is folded on its device, to sums by row and by column, at memory's speed."""
    bits = bits_of(tensor)
    if (rows := len(bits) // _FOLD) > 2:
        table = bits[: rows * _FOLD].view(rows, _FOLD)
        sums = [table.sum(axis, dtype=bits.dtype) for axis in (0, 1)]
        bits = torch.cat([bits[:_HEAD], *sums, bits[rows * _FOLD :]])
    return as_array(bits)


def has_values(tensor: torch.Tensor | None) -> bool:
    """Whether this rank's part of it is more than zeros."""
    return tensor is not None and bool(shard_of(tensor).values.any())


def digest(tensor: torch.Tensor) -> int:
    return digest_bytes(_folded(tensor).tobytes())


def digest_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big")
