"""Operators that torch uses only on CUDA, or in a way that its CPU kernels refuse, in terms of others."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness._torch import dispatcher


def _widening(op: str, rows: Tensor, dim: int, half_to_float: bool) -> Any:
    """Under autocast, CUDA's softmax takes halves and gives floats."""
    return dispatcher.call_kernel(op, "CPU", rows.float() if half_to_float else rows, dim, False)


def _narrowing(op: str, gradient: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Any:
    return dispatcher.call_kernel(op, "CPU", gradient, result, dim, result.dtype).to(dtype)


def _nansum(values: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """CUDA's takes complex numbers too."""
    if values.dtype == torch.complex32:
        return _nansum(values.to(torch.complex64), dim, keepdim).to(dtype or values.dtype)
    return values.masked_fill(values.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def _to_dtype(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        *tensors, dtype = args
        result = product(*(tensor.float() for tensor in tensors), **kwargs).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return kernel


# SyncBatchNorm.


def _by_channel(values: Tensor | None, like: Tensor, missing: float = 0.0) -> Any:
    return missing if values is None else values.view(-1, *[1] * (like.dim() - 2))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_axes(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _statistics(rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(rows), _other_axes(rows), correction=0)
    return mean, (variance + eps).rsqrt()


def _joint_statistics(*args: Any) -> tuple[Tensor, Tensor]:
    _, means, scales, running_mean, running_variance, momentum, eps, counts = args
    shares, total = counts[:, None] / counts.sum(), counts.sum()
    mean = (shares * means).sum(0)
    variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).nan_to_num().sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_variance.lerp_((variance * total / (total - 1)).to(running_variance.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(rows: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor, eps: float) -> Tensor:
    normal = (rows - _by_channel(mean, rows)) * _by_channel(scale, rows)
    result: Tensor = normal * _by_channel(weight, rows, 1.0) + _by_channel(bias, rows)
    return result.to(rows.dtype)


def _gradient_sums(*args: Any) -> tuple[Tensor | None, ...]:
    gradient, rows, mean, scale, weight, for_rows, for_weight, for_bias = args
    plain = _wide(gradient).sum(_other_axes(rows))
    weighted = (gradient * (rows - _by_channel(mean, rows))).sum(_other_axes(rows))
    return (
        plain if for_rows else None,
        weighted if for_rows else None,
        (weighted * scale).to(weight.dtype) if for_weight else None,
        plain.to(weight.dtype, copy=True) if for_bias else None,
    )


def _gradient_of_rows(gradient: Tensor, rows: Tensor, *args: Any) -> Tensor:
    *vectors, counts = args
    mean, scale, weight, plain, weighted = (_by_channel(vector, rows, 1.0) for vector in vectors)
    result: Tensor = (
        (gradient - (plain + (rows - mean) * scale**2 * weighted) / counts.sum()) * scale * weight
    )
    return result.to(rows.dtype)


# Recurrent cells. Their workspaces are as large as CUDA's, and only the backward kernels below read them.


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(
    inputs: Tensor, hidden: Tensor, cell: Tensor, bias: Any = None, more: Any = None
) -> tuple[Tensor, ...]:
    admit, forget, candidate, emit = (_biased(inputs, bias) + _biased(hidden, more)).chunk(4, 1)
    gates = admit, forget, candidate, emit = (
        admit.sigmoid(),
        forget.sigmoid(),
        candidate.tanh(),
        emit.sigmoid(),
    )
    cell = forget * cell + admit * candidate
    return emit * cell.tanh(), cell, torch.cat(gates, 1)


def _lstm_backward(*args: Any) -> tuple[Tensor | None, ...]:
    of_output, of_cell, before, cell, gates, has_bias = args
    admit, forget, candidate, emit = gates.chunk(4, 1)
    of_output = torch.zeros_like(cell) if of_output is None else of_output
    of_cell = _biased(of_output * emit * (1 - cell.tanh() ** 2), of_cell)
    parts = [
        of_cell * candidate * admit * (1 - admit),
        of_cell * before * forget * (1 - forget),
        of_cell * admit * (1 - candidate**2),
        of_output * cell.tanh() * emit * (1 - emit),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, of_cell * forget, of_gates.sum(0) if has_bias else None


def _gru(
    inputs: Tensor, hidden: Tensor, state: Tensor, bias: Any = None, more: Any = None
) -> tuple[Tensor, ...]:
    from_input, from_state = _biased(inputs, bias).chunk(3, 1), _biased(hidden, more).chunk(3, 1)
    reset, keep = ((from_input[gate] + from_state[gate]).sigmoid() for gate in (0, 1))
    candidate = (from_input[2] + reset * from_state[2]).tanh()
    return candidate + keep * (state - candidate), torch.cat(
        [reset, keep, candidate, state, from_state[2]], 1
    )


def _gru_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, candidate, state, from_state = workspace.chunk(5, 1)
    of_candidate = gradient * (1 - keep) * (1 - candidate**2)
    shared = [
        of_candidate * from_state * reset * (1 - reset),
        gradient * (state - candidate) * keep * (1 - keep),
    ]
    of_gates = torch.cat([*shared, of_candidate], 1), torch.cat([*shared, of_candidate * reset], 1)
    return *of_gates, gradient * keep, *(each.sum(0) if has_bias else None for each in of_gates)


def _even_statistics(rows: Tensor, means: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return _joint_statistics(rows, means, *args[:-1], means.new_full((len(means),), args[-1]))


# These get device tensors.
ON_DEVICE: dict[str, Any] = {
    "aten::batch_norm_gather_stats": _even_statistics,
    "aten::batch_norm_gather_stats_with_counts": _joint_statistics,  # its schema hides what it writes
    "aten::_efficientzerotensor": torch.zeros,  # the CPU's has no memory to lend
    **{
        f"aten::_use_{library}_ctc_loss{overload}": lambda *args: False
        for library in ("cudnn", "miopen")
        for overload in ("", ".Tensor")
    },
}
# These get host tensors in the place of a CPU kernel that exists, but does less.
STAND_INS: dict[str, Any] = {
    "aten::nansum": _nansum,
    **{op: partial(_widening, op) for op in ("aten::_softmax", "aten::_log_softmax")},
    **{
        op: partial(_narrowing, op)
        for op in ("aten::_softmax_backward_data", "aten::_log_softmax_backward_data")
    },
}
# These become CPU kernels, so their temporaries take no device memory.
ON_HOST: dict[str, Any] = {
    "aten::_fused_rms_norm": partial(dispatcher.call_decomposed, "aten::_fused_rms_norm"),
    "aten::_fused_rms_norm_backward": partial(dispatcher.call_decomposed, "aten::_fused_rms_norm_backward"),
    **{
        f"aten::{product}.{overload}": _to_dtype(getattr(torch, product))
        for product in ("mm", "bmm", "addmm", "baddbmm")
        for overload in ("dtype", "dtype_out")
    },
    "aten::batch_norm_stats": _statistics,
    "aten::batch_norm_elemt": _normalise,
    "aten::batch_norm_backward_reduce": _gradient_sums,
    "aten::batch_norm_backward_elemt": _gradient_of_rows,
    "aten::_thnn_fused_lstm_cell": _lstm,
    "aten::_thnn_fused_lstm_cell_backward_impl": _lstm_backward,
    "aten::_thnn_fused_gru_cell": _gru,
    "aten::_thnn_fused_gru_cell_backward": _gru_backward,
}
