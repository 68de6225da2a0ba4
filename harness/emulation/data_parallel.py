"""The copies between one process's GPUs that `DataParallel` makes, after torch/csrc/cuda/comm.cpp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness._torch.patches.cuda import provide
from harness.emulation.streams import index_of


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    with torch.no_grad():
        return [tensor.to(torch.device("cuda", device), non_blocking=True) for device in devices]


def _broadcast_all(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    copies = [_broadcast(tensor, devices) for tensor in tensors]
    return [[each[number] for each in copies] for number in range(len(devices))]


def _broadcast_into(tensor: Tensor, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return _scatter_parts([tensor] * len(outputs), outputs, None)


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
    return _scatter_parts(
        tensor.split_with_sizes([each.size(dim) for each in outputs], dim), outputs, streams
    )


def _scatter_parts(parts: Sequence[Tensor], outputs: Sequence[Tensor], streams: Any) -> Sequence[Tensor]:
    for number, (part, output) in enumerate(zip(parts, outputs, strict=True)):
        if not output.is_cuda:
            raise RuntimeError(
                f"Expected all output tensors to be CUDA tensors, but output tensor at index {number}"
            )
        if part.shape != output.shape:
            raise RuntimeError(f"Output tensor at index {number} has incorrect shape: {list(output.shape)}")
        with torch.cuda.stream(streams[number] if streams else None):
            output.copy_(part, non_blocking=True)
    return outputs


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    if not tensors:
        raise RuntimeError("Expected at least one tensor to gather from")
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    device = "cpu" if destination == -1 else f"cuda:{index_of(destination)}"
    is_last = all(tensor.dim() == 4 and not tensor.is_contiguous() for tensor in tensors)
    order = torch.channels_last if is_last else torch.contiguous_format
    return _gather_into(
        tensors, torch.empty(shape, dtype=tensors[0].dtype, device=device, memory_format=order), dim
    )


def _gather_into(tensors: Sequence[Tensor], output: Tensor, dim: int) -> Tensor:
    parts = output.split_with_sizes([tensor.size(dim) for tensor in tensors], dim)
    for number, (part, tensor) in enumerate(zip(parts, tensors, strict=True)):
        if not tensor.is_cuda:
            raise RuntimeError(
                f"Expected all input tensors to be CUDA tensors, but tensor at index {number} is not"
            )
        if part.shape != tensor.shape:
            raise RuntimeError(f"Input tensor at index {number} has invalid shape {list(tensor.shape)}")
        part.copy_(tensor, non_blocking=output.is_cuda)
    return output


def install() -> None:
    provide(broadcast=_broadcast, broadcast_all=_broadcast_all, broadcast_into=_broadcast_into)
    provide(scatter=_scatter, scatter_into=_scatter_into, gather=_gather, gather_into=_gather_into)
