"""Sparse and nested tensors: their operators run on host tensors over the same memory."""

import functools
from typing import Any

import torch
from torch import Tensor

from harness._torch import dispatcher
from harness._torch.dispatcher import parts_of, rebuilt, tree_leaves, tree_map
from harness.emulation.runtime import native
from harness.emulation.unsupported import refuse
from harness.emulation.workers import run_now

_EMULATED, _ABSENT = ("Sparse", "NestedTensor"), ("SparseCsr", "Quantized")
# By the start of the name. They only wrap dense tensors or take them apart, on any device.
_AS_IS: tuple[str, ...] = (
    "_sparse_coo_tensor_with",
    "empty",
    "sparse_resize",
    "_coalesced_",
    "copy_",
    "clone",
    "_to_copy",
)
_AS_IS += ("_nested_tensor_s", "zero_", "resize_as_sparse_", "detach")
# These take dense tensors.
MAKERS = {"aten::_to_sparse", "aten::_to_sparse.sparse_dim", "aten::_nested_tensor_from_mask"}
MAKERS |= {"aten::_nested_from_padded"}


def _to_host(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_cuda:
        return rebuilt(value, [native.on_host(part) for part in parts_of(value)])
    return value


def _through_host(op: str, /, *args: Any, **kwargs: Any) -> Any:
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.is_cuda]
    target = kwargs.get("out", args[0]) if dispatcher.schema(op).is_mutable else None
    device, writes = given[0].device, [] if target is None else parts_of(target)
    reads = [part for each in given for part in parts_of(each)]

    def compute() -> Any:
        host_args, host_kwargs = tree_map(_to_host, (args, kwargs))
        return dispatcher.find(op)(*host_args, **host_kwargs), reads, writes

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return rebuilt(value, [part.to(device, non_blocking=True) for part in parts_of(value)])

    result = run_now(op.removeprefix("aten::"), device, compute)
    if target is None:
        return tree_map(to_device, result)
    return target.copy_(to_device(result)) if target.is_sparse else target


def _as_is(op: str, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """A CPU kernel does not make its tensors' GPU the current one."""
    device = kwargs.get("device") or next((each.device for each in args if isinstance(each, Tensor)), None)
    with torch.cuda.device(device if device and device.type == "cuda" else -1):
        return dispatcher.call_kernel(op, key, *args, **kwargs)


def _refuse(layout: str, /, *args: Any, **kwargs: Any) -> None:
    refuse("A compressed sparse tensor" if layout == "SparseCsr" else "A quantized tensor")


def _suits_any_device(op: str) -> bool:
    results = dispatcher.schema(op).returns
    is_view = any(result.alias_info and not result.alias_info.is_write for result in results)
    has_no_data = results and not any("Tensor" in str(result.type) for result in results)
    return bool(is_view or has_no_data or op.removeprefix("aten::").startswith(_AS_IS))


def register(ops: list[str], library: torch.library.Library) -> None:
    for op in ops:
        if op in MAKERS:
            library.impl(op, functools.partial(_through_host, op), "CUDA")
        for layout in *_EMULATED, *_ABSENT:
            on_cpu = dispatcher.has_kernel(op, f"{layout}CPU")
            if not (on_cpu or dispatcher.has_kernel(op, f"{layout}CUDA")):
                continue
            if layout in _ABSENT:
                kernel = functools.partial(_refuse, layout)
            elif on_cpu and _suits_any_device(op):
                kernel = functools.partial(_as_is, op, f"{layout}CPU")
            else:
                kernel = functools.partial(_through_host, op)
            library.impl(op, kernel, f"{layout}CUDA")
