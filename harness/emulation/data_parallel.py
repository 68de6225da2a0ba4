"""The copies between one process's GPUs that `DataParallel` makes, after torch/csrc/cuda/comm.cpp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness._torch.patches.cuda import provide
from harness.emulation.streams import index_of


def _on_gpus(tensors: Sequence[Tensor], role: str) -> Sequence[Tensor]:
    for number, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                f"Expected all {role} tensors to be CUDA tensors, but {role} tensor at index {number} is not"
            )
    return tensors


def _other_sizes(tensor: Tensor, dim: int, dims: int) -> list[int]:
    return [size for axis, size in enumerate(tensor.shape) if axis != dim % dims]


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    with torch.no_grad():
        return [tensor.to(torch.device("cuda", device), non_blocking=True) for device in devices]


def _broadcast_all(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    copies = [_broadcast(tensor, devices) for tensor in tensors]
    return [[each[number] for each in copies] for number in range(len(devices))]


def _broadcast_into(tensor: Tensor, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    for number, output in enumerate(_on_gpus(outputs, "output")):
        if output.shape != tensor.shape:
            raise RuntimeError(
                f"Expected all output tensors to have same shape as the source {list(tensor.shape)}, "
                f"but output tensor at index {number} has shape {list(output.shape)}"
            )
    return [output.copy_(tensor, non_blocking=True) for output in outputs]


def _scatter(tensor: Tensor, devices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Tensor]:
    if not devices:
        raise RuntimeError("Expected at least one device to scatter to")
    if sizes is not None and len(sizes) != len(devices):
        raise RuntimeError("Expected devices and chunk_sizes to be of same length")
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(sizes, dim)
    moved = []
    for part, device, stream in zip(parts, devices, streams or [None] * len(devices), strict=False):
        with torch.cuda.stream(stream):
            moved.append(part.to(torch.device("cuda", device), non_blocking=True))
    return moved


def _scatter_into(tensor: Tensor, outputs: Sequence[Tensor], dim: int, streams: Any) -> Sequence[Tensor]:
    if not outputs:
        raise RuntimeError("Expected at least one output tensor to scatter to")
    for number, output in enumerate(_on_gpus(outputs, "output")):
        if _other_sizes(output, dim, tensor.dim()) != _other_sizes(tensor, dim, tensor.dim()):
            raise RuntimeError(f"Output tensor at index {number} has incorrect shape: {list(output.shape)}")
    if sum(sizes := [each.size(dim) for each in outputs]) != tensor.size(dim):
        raise RuntimeError(
            f"Total size for output tensors along scatter dim {dim % tensor.dim()} does not match"
        )
    for number, part in enumerate(tensor.split_with_sizes(sizes, dim)):
        with torch.cuda.stream(streams[number] if streams else None):
            outputs[number].copy_(part, non_blocking=True)
    return outputs


def _gathered_shape(tensors: Sequence[Tensor], dim: int) -> list[int]:
    if not tensors:
        raise RuntimeError("Expected at least one tensor to gather from")
    shape = list(tensors[0].shape)
    for number, tensor in enumerate(_on_gpus(tensors, "input")):
        if tensor.dim() != len(shape):
            raise RuntimeError("Expected all input tensors to have the same number of dimensions")
        if _other_sizes(tensor, dim, len(shape)) != _other_sizes(tensors[0], dim, len(shape)):
            raise RuntimeError(f"Input tensor at index {number} has invalid shape {list(tensor.shape)}")
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    return shape


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    shape, device = (
        _gathered_shape(tensors, dim),
        "cpu" if destination == -1 else f"cuda:{index_of(destination)}",
    )
    is_last = all(tensor.dim() == 4 and not tensor.is_contiguous() for tensor in tensors)
    order = torch.channels_last if is_last else torch.contiguous_format
    return _gather_into(
        tensors, torch.empty(shape, dtype=tensors[0].dtype, device=device, memory_format=order), dim
    )


def _gather_into(tensors: Sequence[Tensor], output: Tensor, dim: int) -> Tensor:
    if (shape := _gathered_shape(tensors, dim)) != list(output.shape):
        raise RuntimeError(f"Expected out tensor to have shape {shape}, but got {list(output.shape)}")
    parts = output.split_with_sizes([tensor.size(dim) for tensor in tensors], dim)
    for part, tensor in zip(parts, tensors, strict=True):
        part.copy_(tensor, non_blocking=output.is_cuda)
    return output


def install() -> None:
    provide(broadcast=_broadcast, broadcast_all=_broadcast_all, broadcast_into=_broadcast_into)
    provide(scatter=_scatter, scatter_into=_scatter_into, gather=_gather, gather_into=_gather_into)
