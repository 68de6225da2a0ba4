"""Decides how each of torch's operators runs on an emulated GPU."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from harness._torch import cuda, dispatcher
from harness._torch.dispatcher import has_kernel
from harness.emulation import attention, cuda_only, dtypes, layouts, rules, shapes
from harness.emulation.runtime import native
from harness.emulation.unsupported import refuse

_OWN = {"aten::empty.memory_format", "aten::empty_strided", "aten::record_stream"}  # in module.cpp
# Their CPU kernels suit any device: they touch no data, or are made of other operators.
_AS_IS = {"resize_", "is_set_to", "native_dropout", "_unsafe_view"}
# Each has one kernel for all devices, which would look for cuDNN or the CUDA runtime.
_CHOOSE_A_LIBRARY = {"aten::copy_", "aten::convolution", "aten::_convolution", "aten::convolution_backward"}
_INDEXING = {"index", "_index_put_impl"}
# As `Picks` in traits.h.
_PICKS = dict.fromkeys(_INDEXING, 1) | dict.fromkeys(
    ("index_select", "index_copy", "index_add", "index_fill"), 2
)
_PICKS |= dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), 3)
_ONLY_READ = {
    "index",
    "index_select",
    "gather",
}  # the others copy all of their input, unless they are in place
_BLAS = dict.fromkeys(("mm", "bmm", "addbmm", "baddbmm", "mv", "addmv", "dot", "vdot"), 1)
_BLAS |= dict.fromkeys(("addmm", "_addmm_activation"), 2 if cuda.BLAS_LIGHT_HAS_OWN_WORKSPACE else 1)
_SYNCING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_COLLECTIVE_OUTPUTS = ("output", "tensors")
_STAND_INS = "mesh_harness"
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do

Entry = tuple[str, str, Any]


def _bits(table: dict[str, set[torch.dtype]], family: str) -> int:
    return sum(map(native.dtype_bit, table.get(family, ())))


def _entry(op: str, lends: bool, strict: set[str]) -> Entry:
    full_name, _, overload = op.partition(".")
    name, schema = full_name.removeprefix("aten::"), dispatcher.schema(op)
    family, names = name.removesuffix("_"), [argument.name for argument in schema.arguments]
    written = [bool(argument.alias_info and argument.alias_info.is_write) for argument in schema.arguments]
    if updates_statistics := op == "aten::native_batch_norm":  # which its schema does not say
        written = [argument.startswith("running_") for argument in names]
    returns_a_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)

    traits = native.Traits(name, written)
    traits.as_is = not lends or returns_a_view or name in _AS_IS or (name == "set_" and bool(overload))
    traits.syncs = bool(_SYNCING_TAGS & dispatcher.tags(op))
    traits.copies, traits.strict = name == "copy_", op in strict
    traits.refused, traits.widened = _bits(dtypes.REFUSED, family), _bits(dtypes.WIDENED, family)
    traits.blas = _BLAS.get(family, 0)
    if family in _INDEXING:
        traits.indices = names.index("indices")
    if family in _ONLY_READ or name != family:
        traits.picks = _PICKS.get(family, 0)
    if "generator" in names:
        traits.generator = names.index("generator")
    if op in attention.ON_HOST and "backward" not in op:
        traits.dropout = names.index("dropout_p")
    if updates_statistics:
        traits.training = names.index("training")
    if op in cuda_only.STAND_INS:
        traits.stand_in = f"{_STAND_INS}::{name}"
    if family in rules.RULED:
        traits.rule = family
    if (short := op.removeprefix("aten::")) in shapes.INVENTED:
        traits.invent = short
    return full_name, overload, traits


def _entries(ops: list[str], library: torch.library.Library) -> Iterator[Entry]:
    strict = dispatcher.checking_devices()
    for op in ops:
        if op in _OWN or op in cuda_only.ON_DEVICE or op in layouts.MAKERS:
            continue
        if has_kernel(op, "CPU") or op in _CHOOSE_A_LIBRARY:
            yield _entry(op, True, strict)
        elif has_kernel(op, "CUDA"):
            if any(has_kernel(op, f"Composite{kind}") for kind in ("ExplicitAutograd", "ImplicitAutograd")):
                yield _entry(op, False, strict)
            else:
                library.impl(op, functools.partial(_refuse_op, op), "CUDA")


def _collectives() -> Iterator[Entry]:
    """gloo's calls, which may read pinned memory. Their schemas do not say what they write."""
    for op in dispatcher.names("c10d"):
        name, _, overload = op.partition(".")
        short, arguments = name.removeprefix("c10d::"), dispatcher.schema(op).arguments
        writes = short not in ("send", "broadcast_")  # a broadcast's root only reads
        written = [writes and argument.name.startswith(_COLLECTIVE_OUTPUTS) for argument in arguments]
        yield name, overload, native.Traits(f"gloo's {short.strip('_')}", written)


def _refuse_op(op: str, *args: Any, **kwargs: Any) -> None:
    refuse(f"{op}, which has no CPU kernel,")


def _define_stand_ins() -> torch.library.Library:
    library = torch.library.Library(_STAND_INS, "DEF")
    for op, kernel in cuda_only.STAND_INS.items():
        library.impl(library.define(str(dispatcher.schema(op)).removeprefix("aten::")), kernel, "CPU")
    return library


def install() -> None:
    _libraries.extend([library := torch.library.Library("aten", "IMPL"), _define_stand_ins()])
    for op, kernel in (attention.ON_HOST | cuda_only.ON_HOST).items():
        if dispatcher.exists(op) and not has_kernel(op, "CPU"):
            library.impl(op, kernel, "CPU")
    ops = dispatcher.names("aten")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that torch's own kernels are replaced
        native.install(list(_entries(ops, library)), list(_collectives()))
        for op in cuda_only.ON_DEVICE.keys() & set(ops):
            library.impl(op, cuda_only.ON_DEVICE[op], "CUDA")
        layouts.register(ops, library)
