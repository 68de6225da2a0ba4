"""Decides how each of torch's operators runs on an emulated GPU."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from harness.emulation import attention, cuda_only
from harness.emulation.runtime import native
from harness.emulation.unsupported import refuse

_OWN = {"aten::empty.memory_format", "aten::empty_strided", "aten::record_stream"}  # in module.cpp
# Their CPU kernels suit any device: they touch no data, or are made of other operators.
_AS_IS = {"aten::resize_", "aten::is_set_to", "aten::native_dropout", "aten::_unsafe_view"}
# Each has one kernel for all devices, which would look for cuDNN or the CUDA runtime.
_CHOOSE_A_LIBRARY = {"aten::copy_", "aten::convolution", "aten::_convolution", "aten::convolution_backward"}
_INDEXING = {"aten::index", "aten::_index_put_impl_"}
_SYNCING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_OTHER_LAYOUTS = "Sparse", "SparseCsr", "Quantized", "NestedTensor"
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def _has(op: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op, key))


def _traits(op: str, lends: bool) -> tuple[str, str, Any]:
    name, _, overload = op.partition(".")
    schema = torch._C._get_schema(name, overload)
    names = [argument.name for argument in schema.arguments]
    written = [bool(argument.alias_info and argument.alias_info.is_write) for argument in schema.arguments]
    if updates_statistics := op == "aten::native_batch_norm":  # which its schema does not say
        written = [argument.startswith("running_") for argument in names]
    returns_a_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    sets_storage = name == "aten::set_" and bool(overload)
    traits = native.Traits(
        name.partition("::")[2],
        written,
        not lends or returns_a_view or sets_storage or name in _AS_IS,
        name not in _INDEXING
        and bool(_SYNCING_TAGS & set(torch._C._get_operation_overload(name, overload)[2])),
        name == "aten::copy_",
        names.index("indices") if name in _INDEXING else -1,
        names.index("generator") if "generator" in names else -1,
        names.index("dropout_p") if op in attention.ON_HOST and "backward" not in op else -1,
        names.index("training") if updates_statistics else -1,
    )
    return name, overload, traits


def _kernels(ops: list[str], library: torch.library.Library) -> Iterator[tuple[str, str, Any]]:
    for op in ops:
        if op in _OWN or op in cuda_only.ON_DEVICE:
            continue
        if _has(op, "CPU") or op in _CHOOSE_A_LIBRARY:
            yield _traits(op, lends=True)
        elif _has(op, "CUDA"):
            if any(_has(op, f"Composite{kind}") for kind in ("ExplicitAutograd", "ImplicitAutograd")):
                yield _traits(op, lends=False)
            else:
                library.impl(op, functools.partial(_refuse_op, op), "CUDA")


def _refuse_op(op: str, *args: Any, **kwargs: Any) -> None:
    refuse(f"{op}, which has no CPU kernel,")


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for op, kernel in (attention.ON_HOST | cuda_only.ON_HOST).items():
        if _exists(op):
            library.impl(op, kernel, "CPU")
    ops = [op for op in torch._C._dispatch_get_all_op_names() if op.startswith("aten::") and _exists(op)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that torch's own kernels are replaced
        _replace_cuda_kernels(ops, library)


def _replace_cuda_kernels(ops: list[str], library: torch.library.Library) -> None:
    native.install(list(_kernels(ops, library)))
    for op in cuda_only.ON_DEVICE.keys() & set(ops):
        library.impl(op, cuda_only.ON_DEVICE[op], "CUDA")
    for op, layout in itertools.product(ops, _OTHER_LAYOUTS):
        if _has(op, f"{layout}CPU") or _has(op, f"{layout}CUDA"):
            library.impl(op, functools.partial(_refuse_layout, layout), f"{layout}CUDA")


def _refuse_layout(layout: str, /, *args: Any, **kwargs: Any) -> None:
    refuse(f"A {layout.removesuffix('Tensor').removesuffix('Csr').lower()} tensor")


def _exists(op: str) -> bool:
    name, _, overload = op.partition(".")
    try:
        return bool(torch._C._dispatch_find_schema_or_throw(name, overload))
    except RuntimeError:
        return False
