"""Clipping and stepping where parameters lie on different meshes, which torch's own functions refuse."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils import clip_grads_with_norm_, get_total_norm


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
    alike: dict[object, list[Any]] = defaultdict(list)  # torch's functions take one mesh at a time
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            parameter.grad = gradient = without_partial_sums(gradient)
            layout = (gradient.device_mesh, gradient.placements) if isinstance(gradient, DTensor) else None
            alike[layout].append(parameter)
    norms = [get_total_norm([parameter.grad for parameter in group]) for group in alike.values()]
    norm = get_total_norm([each.full_tensor() if isinstance(each, DTensor) else each for each in norms])
    for group in alike.values():
        clip_grads_with_norm_(group, max_norm, norm)
    return norm


def step_mixed_groups_singly(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """One foreach kernel, the default on a GPU, cannot take whole tensors beside DTensors."""
    for group in optimizer.param_groups:
        if is_mixed(group["params"]):
            group.update({kernel: False for kernel in ("foreach", "fused") if kernel in group})


def is_mixed(parameters: Iterable[torch.Tensor]) -> bool:
    return len({getattr(parameter, "device_mesh", None) for parameter in parameters}) > 1
