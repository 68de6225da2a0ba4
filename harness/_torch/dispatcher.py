"""The dispatcher's table of operators, by names such as `aten::add.Tensor`."""

import re
from importlib.resources import files
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map


def names(namespace: str) -> list[str]:
    found = torch._C._dispatch_get_all_op_names()
    return [op for op in found if op.startswith(f"{namespace}::") and exists(op)]


def exists(op: str) -> bool:
    name, _, overload = op.partition(".")
    try:
        return bool(torch._C._dispatch_find_schema_or_throw(name, overload))
    except RuntimeError:
        return False


def has_kernel(op: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op, key))


def schema(op: str) -> Any:
    name, _, overload = op.partition(".")
    return torch._C._get_schema(name, overload)


def tags(op: str) -> set[torch.Tag]:
    name, _, overload = op.partition(".")
    return set(torch._C._get_operation_overload(name, overload)[2])


def find(op: str) -> Any:
    name, _, overload = op.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def call_kernel(op: str, key: str, /, *args: Any, **kwargs: Any) -> Any:
    return find(op).redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs)


def call_decomposed(op: str, /, *args: Any, **kwargs: Any) -> Any:
    return decomposition_table[find(op)](*args, **kwargs)


def checking_devices() -> set[str]:
    """The operators whose CUDA kernels take not even a scalar from the CPU, by torch's own table."""
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    entries = re.findall(r"^- func: ([\w.]+)(.*(?:\n(?!- func:).*)*)", table, re.MULTILINE)
    return {
        f"aten::{name}"
        for name, body in entries
        if "device_check: NoCheck" not in body and re.search(r"\bCUDA\b|structured_delegate", body)
    }


def parts_of(tensor: Any) -> list[torch.Tensor]:
    """The dense tensors in which a sparse or nested one keeps its data."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    return [tensor.values() if tensor.is_nested else tensor]


def rebuilt(like: Any, parts: list[torch.Tensor]) -> torch.Tensor:
    """The reverse of `parts_of`, on whichever device the parts are."""
    if like.is_sparse:
        return torch.sparse_coo_tensor(
            parts[0], parts[1], like.shape, is_coalesced=like.is_coalesced(), check_invariants=False
        )
    if like.is_nested:
        layout = like._nested_tensor_size(), like._nested_tensor_strides()
        return torch._nested_view_from_buffer(parts[0], *layout, like._nested_tensor_storage_offsets())
    return parts[0]
