"""What ProcessGroupNCCL refuses, with its error types."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness._torch import cuda
from harness.emulation import devices
from harness.emulation.runtime import native

_Op: Any = dist.ReduceOp.RedOpType
_UNKNOWN_TO_NCCL = torch.int16, torch.uint16, torch.uint32, torch.uint64


def dense(*tensors: Tensor) -> None:
    """Where torch has no such check, NCCL would move the wrong bytes in silence."""
    for tensor in tensors:
        if not tensor.is_cuda:
            raise ValueError("Tensors must be CUDA and dense")
        if not native.is_dense(tensor):
            raise ValueError("Tensors must be non-overlapping and dense")
        if tensor.dtype in _UNKNOWN_TO_NCCL:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
        if tensor.device != tensors[0].device:
            raise ValueError("Expected list of tensors on the same device")


def contiguous(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not native.is_contiguous(tensor):
            raise ValueError("Tensors must be contiguous")
    dense(*tensors)


def only(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise RuntimeError("Expecting one tensor only but got multiple.")
    return tensors[0]


def reduction(op: Any, tensor: Tensor) -> None:
    kind = op.op
    if kind in (_Op.BAND, _Op.BOR, _Op.BXOR):
        raise ValueError(f"Cannot use ReduceOp.{kind.name} with NCCL")
    if kind == _Op.AVG and tensor.dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if kind == _Op.PREMUL_SUM and not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError("PreMulSum Data type must be half, float, or double")
    if tensor.is_floating_point() and tensor.itemsize == 1:
        if not cuda.MODERN_NCCL:  # torch's spelling
            raise RuntimeError("Float8 dtypes are not currenlty supported for NCCL reductions")
        if tensor.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise RuntimeError("Unsupported Float8 type for NCCL reduction")
        if devices.model.capability < (9, 0):
            raise dist.DistBackendError("NCCL error: invalid argument. FP8 reductions need sm90 or newer.")


def whole_and_part(whole: Tensor, part: Tensor, size: int) -> None:
    if whole.dtype != part.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.numel() != part.numel() * size:
        raise ValueError(
            f"a tensor of {whole.numel()} elements is not world_size times one of {part.numel()}"
        )


def root(rank: int, size: int) -> int:
    if not 0 <= rank < size:
        raise ValueError(f"invalid root rank: {rank}")
    return rank


def one_for_each(parts: Sequence[Tensor], size: int, like: Tensor | None = None) -> None:
    if len(parts) != size:
        raise ValueError(
            f"Incorrect list size {len(parts)}. It should be {size}, the size of the process group."
        )
    if like is not None and any((part.dtype, part.shape) != (like.dtype, like.shape) for part in parts):
        raise ValueError(f"invalid tensor type or size: each must be {like.dtype}{list(like.shape)}")


def split_bytes(tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    if not rows:
        if len(tensor) % size:
            raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        rows = [len(tensor) // size] * size
    if len(rows) != size:
        raise RuntimeError("Number of tensor splits not equal to group size")
    if sum(rows) != len(tensor):
        raise RuntimeError("Split sizes doesn't match total dim 0 size")
    return [count * tensor.shape[1:].numel() * tensor.itemsize for count in rows]
