"""What a CUDA kernel does beside computing, where that depends on its arguments.

It may refuse them, make the host wait, or take temporary memory. Operators are named as in dtypes.py.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.emulation import attention
from harness.emulation.unsupported import GPU_REFUSES

Arguments = list[Any]
_LONGEST_SORTED_IN_PLACE = 4096


class Effects(NamedTuple):
    syncs: bool = False
    temporaries: list[int] = []  # noqa: RUF012  # in bytes


def _always(args: Arguments) -> bool:
    return True


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _given(indices: list[Tensor | None]) -> list[Tensor]:
    return [index for index in indices if index is not None]


def _indices_sync(indices: list[Tensor | None]) -> bool:
    """A mask is counted on the host, and an index from the host is copied with a wait."""
    return any((index.itemsize == 1 or index.is_cpu) and index.numel() for index in _given(indices))


def _put_syncs(args: Arguments) -> bool:
    _, indices, values, accumulates = args[:4]
    is_scalar, given = values.is_cpu and values.numel() == 1, _given(indices)
    if is_scalar and not accumulates and len(given) == 1 and given[0].itemsize == 1 and given[0].is_cuda:
        return False  # canDispatchToMaskedFill
    return is_scalar or _indices_sync(indices)


_SYNCS: dict[str, Callable[[Arguments], bool]] = {
    "index": lambda args: _indices_sync(args[1]),
    "_index_put_impl": _put_syncs,
    "repeat_interleave": lambda args: args[1] is None,
    "masked_fill": lambda args: _is_on_device(args[2]),
    "index_fill": lambda args: _is_on_device(args[3]),
    "bincount": _always,
    "normal": lambda args: _is_on_device(args[1]),
    "histc": lambda args: args[2] == args[3],
}

# Those that call alertNotDeterministic.
_NOT_DETERMINISTIC: dict[str, Callable[[Arguments], bool]] = {
    **{
        f"{name}_backward": _always
        for names in (
            ("avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d"),
            ("fractional_max_pool2d", "fractional_max_pool3d", "grid_sampler_2d", "grid_sampler_3d"),
            ("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
            ("reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "_ctc_loss"),
        )
        for name in names
    },
    "nll_loss2d_forward": lambda args: args[3] != 0,
    "_embedding_bag_dense_backward": lambda args: args[7] == 2,
    "put": _always,
    "histc": lambda args: args[0].is_floating_point(),
    "bincount": lambda args: args[1] is not None,
    "median": lambda args: len(args) > 1,
    "nanmedian": lambda args: len(args) > 1,
    "scatter_reduce": lambda args: args[4] == "prod",
}


def _alert(op: str) -> None:
    text = (
        f"{op}_cuda does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True)'."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(f"{text} {GPU_REFUSES}")
    warnings.warn(text, stacklevel=1)


def _one_dtype(rows: Tensor, *parameters: Tensor | None) -> str:
    """The CPU also takes float32 weights for a narrower input."""
    other = next((each for each in _given(list(parameters)) if each.dtype != rows.dtype), None)
    return "" if other is None else f"expected scalar type {rows.dtype} but found {other.dtype}."


# Each gives the error's text, if any.
_REFUSALS: dict[str, Callable[[Arguments], str]] = {
    "native_layer_norm": lambda args: _one_dtype(args[0], args[2], args[3]),
    "native_group_norm": lambda args: _one_dtype(*args[:3]),
    "scatter_reduce": lambda args: (
        "scatter_reduce is not implemented for 'Bool'."
        if args[0].dtype == torch.bool and args[4] in ("prod", "amin", "amax")
        else ""
    ),
    "_scaled_dot_product_flash_attention": attention.why_not_flash,
}


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _in_attentions_backward(args: Arguments) -> list[int]:
    """As in flash_api.cpp: sums and the queries' gradient in float32, and each head's own keys and values."""
    (batch, heads, length, width), key = args[1].shape, args[2]
    sums = batch * heads * _rounded(length, 128) * 4
    shared_by = heads // key.size(1)
    return [sums, sums * _rounded(width, 32), *([key.nbytes * shared_by] * 2 if shared_by > 1 else [])]


def _in_sorting(args: Arguments) -> list[int]:
    """As in Sort.cpp: a short row is sorted in place. cub takes the positions, and a copy of both."""
    values = args[0]
    dim = next((each for each in args[1:] if type(each) is int), -1)
    if not values.dim() or values.size(dim) <= _LONGEST_SORTED_IN_PLACE:
        return []
    return [values.numel() * 8, values.numel() * 8 + values.nbytes]


_TEMPORARIES: dict[str, Callable[[Arguments], list[int]]] = {
    "_scaled_dot_product_flash_attention_backward": _in_attentions_backward,
    "_scaled_dot_product_efficient_attention_backward": _in_attentions_backward,
    "sort": _in_sorting,
}

RULED = {*_SYNCS, *_NOT_DETERMINISTIC, *_REFUSALS, *_TEMPORARIES}


def apply_rule(op: str, args: Arguments) -> Effects:
    if op in _REFUSALS and (problem := _REFUSALS[op](args)):
        raise RuntimeError(f"{problem} {GPU_REFUSES}")
    if (
        torch.are_deterministic_algorithms_enabled()
        and op in _NOT_DETERMINISTIC
        and _NOT_DETERMINISTIC[op](args)
    ):
        _alert(op)
    return Effects(op in _SYNCS and _SYNCS[op](args), _TEMPORARIES[op](args) if op in _TEMPORARIES else [])
