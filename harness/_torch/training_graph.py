"""Reads autograd's graph before a backward pass runs."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

_NON_SMOOTH = re.compile("Relu|relu|Threshold|Hard|Clamp|Abs|Max[^i]|Amax|Topk|Selu")
_UNCOUNTED = 2**32
_OPAQUE = re.compile("Compiled|CheckpointFunction")


@dataclass
class Rounding:
    """What decides how far rounding can move a gradient."""

    epsilon: float = 0.0  # of the coarsest dtype on the way
    non_smooth: set[int] = field(default_factory=set)  # the leaves that lie behind such an activation
    relus: int = 0  # how many values pass through a ReLU
    active: int = 0  # a digest of which are above 0, which no split of the batch changes
    switches: int = 0  # how many pass through other non-smooth functions


def nodes_of(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """A view's own node is dropped if the view is then changed in place, so its base's comes too."""
    return [each.grad_fn for t in tensors for each in (t, t._base) if each is not None and each.grad_fn]


def _start(root: Any) -> Any:
    return root.grad_fn if isinstance(root, torch.Tensor) else root.node


def is_loss(root: Any) -> bool:
    return isinstance(root, torch.Tensor) and root.numel() == 1


def leaves_of(roots: Iterable[Any]) -> list[torch.Tensor]:
    seen = dict.fromkeys(filter(None, map(_start, roots)))
    waiting = list(seen)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen[node] = None
                waiting.append(node)
    return [node.variable for node in seen if type(node) is torch._C._functions.AccumulateGrad]  # type: ignore[attr-defined]


def add_rounding(rounding: Rounding, roots: Iterable[Any]) -> None:
    # Where a gradient is handed in, as to a pipeline's stage, it may have come through anything.
    waiting = [(node, not is_loss(root)) for root in roots if (node := _start(root))]
    seen: dict[Any, bool] = {}
    while waiting:
        node, behind = waiting.pop()
        if node not in seen:
            _count(rounding, node)
        elif seen[node] or not behind:
            continue
        seen[node] = behind
        if behind and hasattr(node, "variable"):
            rounding.non_smooth.add(id(node.variable))
        behind = behind or bool(_NON_SMOOTH.search(node.name()) or _OPAQUE.search(node.name()))
        waiting += [(each, behind) for each, _ in node.next_functions if each is not None]


def _count(rounding: Rounding, node: Any) -> None:
    results = node._input_metadata
    dtypes = [each.dtype for each in results if each.dtype.is_floating_point]
    rounding.epsilon = max([rounding.epsilon, *(torch.finfo(dtype).eps for dtype in dtypes)])
    if _OPAQUE.search(name := node.name()):
        rounding.switches += _UNCOUNTED
    elif name == "ReluBackward0" and (result := _saved_result(node)) is not None:
        rounding.relus += result.numel()
        counts = (torch.atleast_2d(result) > 0).flatten(0, -2).sum(0).tolist()
        rounding.active += sum(count * (index + 1) ** 2 for index, count in enumerate(counts))
    elif _NON_SMOOTH.search(name):
        rounding.switches += _UNCOUNTED if results[0].is_nested_tensor else math.prod(results[0].shape)


def _saved_result(node: Any) -> torch.Tensor | None:
    """None if reading it would run a hook, such as activation checkpointing's."""
    try:
        if getattr(getattr(node, "_raw_saved_result", None), "unpack_hook", True) is not None:
            return None
        result = node._saved_result.detach()
    except RuntimeError:  # freed or changed in place, which backward itself is about to report
        return None
    return result if type(result) is torch.Tensor and not result.is_nested else None


def uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    if hasattr(torch._C, "_get_fp32_precision_getter"):  # reading allow_tf32 raises once this has been set
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)
