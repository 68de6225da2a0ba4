"""Triton's kernels, through its own interpreter. Its loads and stores tell what each one touches."""

import functools
import os
import sys
import threading
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from harness._torch import cuda, triton
from harness._torch.dispatcher import tree_leaves, tree_map
from harness.emulation import graphs
from harness.emulation.imports import after_import
from harness.emulation.runtime import native
from harness.emulation.unsupported import refuse, say_once
from harness.emulation.workers import run_now

Sides = tuple[list[Tensor], list[Tensor]]  # read and written
_one_at_a_time = threading.Lock()  # the interpreter keeps its state in globals
_spans: set[tuple[bool, int, int]] = set()  # whether it was written, and the first and last address


def _noting(writes: bool, mask_at: int | None, access: Any) -> Any:
    def noted(builder: Any, *args: Any, **kwargs: Any) -> Any:
        addresses = args[mask_at == 3].data  # an atomic operation names its kind first
        if mask_at is not None:
            addresses = addresses[args[mask_at].data.astype(bool)]
        if addresses.size:
            _spans.add((writes, int(addresses.min()), int(addresses.max())))
        return access(builder, *args, **kwargs)

    return noted


def _interpret(call: Any, tensors: list[Tensor], hosts: list[Tensor], arguments: Any) -> Sides:
    """Gives what was read and written. The interpreter has no bfloat16 arithmetic, so it gets float32."""
    wide: dict[int, tuple[Tensor, Tensor]] = {}
    lent = {}
    for tensor, host in zip(tensors, hosts, strict=True):
        whole = host.new_empty(0).set_(host.untyped_storage())
        if host.dtype == torch.bfloat16:
            whole = wide.setdefault(whole.data_ptr(), (whole, whole.float()))[1]
        lent[id(tensor)] = whole.as_strided(host.shape, host.stride(), host.storage_offset())
    args, kwargs = tree_map(lambda value: lent.get(id(value), value), arguments)
    touched: Sides = [], []
    with _one_at_a_time:
        _spans.clear()
        call(*args, **kwargs)
        for tensor, host in zip(tensors, hosts, strict=True):
            twin = lent[id(tensor)]
            start = twin.data_ptr()
            extent = sum((size - 1) * stride for size, stride in zip(twin.shape, twin.stride(), strict=True))
            last = start + extent * twin.itemsize
            for writes in {writes for writes, low, high in _spans if low <= last and start <= high}:
                touched[writes].append(tensor)
                if writes and twin.dtype != host.dtype:
                    host.copy_(twin)
    return touched


def _running(run: Any) -> Any:
    def run_on_device(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if any(each.is_cpu and not each.is_pinned() for each in given):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        if not (tensors := [each for each in given if each.is_cuda]) or kwargs.get("warmup"):
            return run(kernel, *args, **kwargs)
        say_once("Triton's kernels run in its interpreter on emulated GPUs, with their first configuration.")
        stream, name = torch.cuda.current_stream(), f"the Triton kernel {kernel.fn.__name__}"
        with cuda.without_modes(), torch.no_grad():
            hosts = [native.on_host(tensor) for tensor in tensors]
            work = functools.partial(
                _interpret, functools.partial(run, kernel), tensors, hosts, (args, kwargs)
            )
            if any(native.is_large(each.nbytes, each.dtype) for each in tensors):
                for tensor in tensors:  # any of them may be a result
                    native.make_up(tensor)
                native.enqueue(stream, name, tensors, []).finish("")
            elif graphs.capturing and native.is_captured(stream):
                graphs.capturing.keep([(tensor, True) for tensor in tensors])
                native.catch_up(stream)
                native.enqueue(stream, name, *(sides := work())).finish("")
                uses = [(tensor, bool(writes)) for writes, side in enumerate(sides) for tensor in side]
                graphs.capturing.add(lambda seed: work(), None, uses)
            else:
                run_now(name, stream.device, lambda: (None, *work()))
        return None

    return run_on_device


def _watch(interpreter: Any) -> None:
    builder = interpreter.InterpreterBuilder
    builder.create_masked_load = _noting(False, 1, builder.create_masked_load)
    builder.create_masked_store = _noting(True, 2, builder.create_masked_store)
    builder.create_atomic_rmw = _noting(True, 3, builder.create_atomic_rmw)
    builder.create_atomic_cas = _noting(True, None, builder.create_atomic_cas)
    interpreter.GridExecutor.__call__ = _running(interpreter.GridExecutor.__call__)
    triton.leave_arguments_in_place(interpreter)


def _from_libdevice(name: str) -> Any:
    """The interpreter has none of CUDA's mathematical functions, so torch's stand in."""

    def compute(first: Any, *others: Any) -> Any:
        if not hasattr(torch, name):
            refuse(f"libdevice's {name}")
        operands = [each.handle.data if hasattr(each, "handle") else each for each in (first, *others)]
        data = getattr(torch, name)(*(torch.tensor(each, device="cpu") for each in operands)).numpy()
        if (data.dtype, data.shape) != (first.handle.data.dtype, first.handle.data.shape):
            refuse(f"libdevice's {name}, with these operands,")
        return type(first)(type(first.handle)(data, first.handle.dtype), first.type)

    return compute


def _fill_libdevice(module: Any) -> None:
    for name, value in list(vars(module).items()):
        if getattr(value, "__module__", None) == module.__name__:
            setattr(module, name, _from_libdevice(name))


def choose_the_interpreter() -> None:
    """Triton reads it as each kernel is defined. A forked rank has other variables than its server had."""
    if "triton.runtime.jit" in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"


def _interpret_earlier_ones(jit: Any) -> None:
    """Those that were defined before the variable was set, as Triton's own library may be."""

    @functools.cache
    def twin(function: Any) -> Any:
        return import_module("triton.runtime.interpreter").InterpretedFunction(function)

    jit.JITFunction.__call__ = lambda self, *args, **kwargs: twin(self.fn)(*args, **kwargs)
    jit.JITFunction.run = lambda self, *args, **kwargs: twin(self.fn).run(*args, **kwargs)
    choose_the_interpreter()


def install() -> None:
    after_import("triton.runtime.jit", _interpret_earlier_ones)
    after_import("triton.language.extra.libdevice", _fill_libdevice)
    after_import("triton.runtime.interpreter", _watch)
    after_import("triton.runtime.autotuner", triton.skip_tuning)
