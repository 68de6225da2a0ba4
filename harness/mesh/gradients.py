"""Clipping and stepping where parameters lie on different meshes, which torch's own functions refuse."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate


def without_partial_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Finish any reduction that a DTensor has put off. Only then does it make a collective."""
    if not isinstance(tensor, DTensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    summed = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    return tensor.redistribute(placements=summed)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def clip_grad_norm(parameters: Iterable[torch.Tensor], max_norm: float) -> torch.Tensor:
    """Scale reduced gradients so that their joint 2-norm is at most `max_norm`. Return the norm before.

    Every rank must call it, with its share of the same parameters.
    """
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not gradients:
        return torch.zeros(())
    squares = torch.stack([_share_of_square(without_partial_sums(gradient)) for gradient in gradients]).sum()
    dist.all_reduce(squares)
    norm = squares.sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # as torch does
    for gradient in gradients:
        local(gradient).mul_(scale)
    return norm


def _share_of_square(gradient: torch.Tensor) -> torch.Tensor:
    """Ranks that hold the same piece each count for their share of it."""
    copies = dist.get_world_size()
    if isinstance(gradient, DTensor):
        for axis, placement in enumerate(gradient.placements):
            copies //= 1 if placement.is_replicate() else gradient.device_mesh.size(axis)
    precise = torch.promote_types(gradient.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(local(gradient), dtype=precise)
    return norm.square() / copies


def step_mixed_groups_singly(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """One foreach kernel, the default on a GPU, cannot take whole tensors beside DTensors."""
    for group in optimizer.param_groups:
        if is_mixed(group["params"]):
            group.update({kernel: False for kernel in ("foreach", "fused") if kernel in group})


def is_mixed(parameters: Iterable[torch.Tensor]) -> bool:
    return len({getattr(parameter, "device_mesh", None) for parameter in parameters}) > 1
