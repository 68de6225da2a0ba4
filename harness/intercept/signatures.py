"""For each c10d op, what its members must agree on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness._torch import compat
from harness._util.calls import GAPS, POINT_TO_POINT, ROW_MAJOR, Splits, Terms

# The op, its public name, and the argument whose size is the same on every member.
OPS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "input_tensors"),
    "_allgather_base_": ("all_gather", "input_tensor"),
    "allgather_coalesced_": ("all_gather", "input_list"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs"),
    "reduce_scatter_": ("reduce_scatter", "output_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "outputs"),
    "gather_": ("gather", "input_tensors"),
    "gather_into_tensor_": ("gather", "input_tensor"),
    "scatter_": ("scatter", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "barrier": ("barrier", "tensor"),
    "monitored_barrier_": ("monitored_barrier", "tensor"),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
    "recv_any_source_": ("recv", "tensors"),
}
_BARRIERS = ("barrier", "monitored_barrier")
_NEED_EVERY_MEMBER = ("all_reduce", "all_gather", "reduce_scatter")
# These may be uneven by rank, so the members agree on the list of everyone's sizes.
_EVERYONES_PARTS = {"allgather_": "output_tensors", "reduce_scatter_": "input_tensors"}
_TAKEN_AS_THEY_LIE = dict.fromkeys(
    ("allreduce_", "broadcast_", "reduce_", "send", "recv_", "recv_any_source_"), "tensors"
)
_TAKEN_AS_THEY_LIE |= {
    "scatter_": "output_tensors",
    "gather_": "input_tensors",
    "_reduce_scatter_base_": "input_tensor",
}


@dataclass(frozen=True, eq=False)  # `_built` shares equal ones, and identity is quick to hash
class Signature:
    op: str
    device: str
    terms: Terms
    needs_all: bool
    reduce_op: str | None
    splits: Splits | None


def signature(name: str, arguments: dict[str, Any], members: Sequence[int]) -> Signature | None:
    """None for a call with no tensors, which torch will refuse."""
    op, sized = OPS[name]
    tensors = arguments[sized]
    if type(tensors) is not list:
        tensors = [tensors]
    if not tensors:
        return None
    device = "cpu" if tensors[0].is_cpu else tensors[0].device.type
    if op in _BARRIERS:
        return _built(op, device)
    if op == "all_to_all":
        return _built(op, device, tensors[0].dtype, splits=_splits(arguments, len(members)))

    size: int | tuple[int, ...] = tensors[0].numel()
    if len(tensors) > 1:  # coalesced
        size = tuple(map(torch.Tensor.numel, tensors))
    if name in _EVERYONES_PARTS and arguments[_EVERYONES_PARTS[name]]:
        parts = tuple(part.numel() for part in arguments[_EVERYONES_PARTS[name]][0])
        size = parts if len(set(parts)) > 1 else size
    reduce_op = compat.reduce_op_name(arguments["reduce_op"]) if "reduce_op" in arguments else None
    if (root := arguments.get("root_rank")) is not None and 0 <= root < len(members):
        root = members[root]
    return _built(op, device, tensors[0].dtype, size, reduce_op, root, order=_memory_order(name, arguments))


def _memory_order(name: str, arguments: dict[str, Any]) -> str:
    """Where the backend ignores strides, the members' tensors must have the same."""
    if name not in _TAKEN_AS_THEY_LIE:
        return ROW_MAJOR
    given = arguments[_TAKEN_AS_THEY_LIE[name]]
    tensor = given[0] if type(given) is list else given
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return ROW_MAJOR
    axes = sorted(
        (axis for axis in range(tensor.dim()) if tensor.size(axis) > 1), key=tensor.stride, reverse=True
    )
    dense = tensor.permute(*axes, *(axis for axis in range(tensor.dim()) if axis not in axes)).is_contiguous()
    if tensor.is_cuda:  # NCCL's own refusal says more
        channels_last = tensor.dim() >= 4 and axes[-1] == 1
        refused = not dense or (name in ("allreduce_", "broadcast_", "reduce_") and not channels_last)
        return ROW_MAJOR if refused else f"of axes {axes}"
    if name in ("send", "recv_", "recv_any_source_") or (name == "gather_" and compat.GLOO_GATHERS_ANY_ORDER):
        return ROW_MAJOR  # gloo refuses it, or copies it
    return f"of axes {axes}" if dense else ROW_MAJOR if name == "_reduce_scatter_base_" else GAPS


@functools.lru_cache(maxsize=1024)  # programs repeat themselves
def _built(
    op: str,
    device: str,
    dtype: torch.dtype | None = None,
    size: int | tuple[int, ...] | None = None,
    reduce_op: str | None = None,
    root: int | None = None,
    splits: Splits | None = None,
    order: str | None = None,
) -> Signature:
    terms = {
        "operation": None if op in POINT_TO_POINT else op,
        "dtype": dtype and str(dtype).removeprefix("torch."),
        "size": size,
        "reduce op": reduce_op,
        "root": root,
        "memory order": order,
    }
    needs_all = op in _BARRIERS or (op in _NEED_EVERY_MEMBER and isinstance(size, int) and size > 0)
    given = tuple(term for term in terms.items() if term[1] is not None)
    return Signature(op, device, given, needs_all, reduce_op, splits)


def _splits(arguments: dict[str, Any], size: int) -> Splits | None:
    """How many elements go to, and are expected from, each member."""
    if "input" in arguments:
        sent = _split(arguments["input"], arguments["input_split_sizes"], size)
        expected = _split(arguments["output"], arguments["output_split_sizes"], size)
    else:
        sent = tuple(part.numel() for part in arguments["input_tensors"])
        expected = tuple(part.numel() for part in arguments["output_tensors"])
    return (sent, expected) if len(sent) == len(expected) == size else None


def _split(tensor: torch.Tensor, rows: Sequence[int], size: int) -> tuple[int, ...]:
    if not rows:
        return (tensor.numel() // size,) * size
    return tuple(count * tensor.shape[1:].numel() for count in rows)
