"""Puts `torch.cuda`, and the few parts of torch that call the CUDA runtime directly, on the emulated GPUs."""

import ctypes
import functools
import os
import warnings
from types import SimpleNamespace
from typing import Any

import torch

from harness._torch import cuda
from harness._torch.dispatcher import tree_leaves
from harness._torch.patches import cuda as patches
from harness.emulation import devices, pinned
from harness.emulation.runtime import native
from harness.emulation.streams import CUDA, Event, ExternalStream, Stream, index_of
from harness.emulation.unsupported import GPU_REFUSES, refusing, say_once

NCCL_VERSION, CUDA_VERSION = (2, 26, 2), "12.8"
_ERRORS = {2: "out of memory", 712: "memory is already mapped", 713: "host memory is not registered"}
_sync_debug_mode = 0


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _set_device(device: int) -> None:
    devices.start()
    native.set_device(device)


def _exchange_device(device: int) -> int:
    if device < 0:
        return -1
    before = index_of()
    _set_device(device)
    return before


def _set_sync_debug_mode(mode: int) -> None:
    global _sync_debug_mode
    if mode not in (0, 1, 2):
        raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
    _sync_debug_mode = mode
    native.tell_of_syncs(bool(mode))


def synchronized() -> None:
    if _sync_debug_mode == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def _create_stream(address: int) -> int:
    ctypes.c_void_p.from_address(address).value = native.new_stream(devices.checked(None)).stream_id
    return 0


def _check_error(code: int) -> None:
    if code:
        raise torch.cuda.CudaError(code)


def _provide_functions() -> None:
    cudart = SimpleNamespace(
        cudaProfilerStart=lambda: 0,
        cudaProfilerStop=lambda: 0,
        cudaHostRegister=pinned.register,
        cudaHostUnregister=pinned.unregister,
        cudaStreamCreate=_create_stream,
        cudaStreamDestroy=lambda handle: 0,
        cudaMemGetInfo=devices.memory_info,
        cudaError=type("cudaError", (int,), {"success": 0}),
        cudaGetErrorString=lambda code: _ERRORS.get(code, "unknown error"),
    )
    marks = "rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"
    patches.provide(
        start=devices.start,
        call_once_started=lambda call, **kinds: call(),
        is_in_bad_fork=devices.is_in_bad_fork,
        is_available=devices.is_available,
        device_count=devices.device_count,
        get_device_properties=devices.properties,
        mem_get_info=devices.memory_info,
        get_arch_list=lambda: ["sm_{}{}".format(*devices.model.capability)],
        is_bf16_supported=lambda including_emulation=True: (
            including_emulation or devices.model.capability >= (8, 0)
        ),
        current_device=native.current_device,
        set_device=_set_device,
        exchange_device=_exchange_device,
        maybe_exchange_device=lambda device: _exchange_device(device),  # dynamo wants two functions
        can_access_peer=lambda device, peer: device != peer,
        Stream=Stream,
        ExternalStream=ExternalStream,
        Event=Event,
        synchronize=native.synchronize,
        current_stream=lambda device: (native.current_stream(device), index_of(device), CUDA),
        raw_stream=native.current_stream,
        default_stream=lambda device: (0, devices.checked(device), CUDA),
        set_stream=lambda stream_id, device_index, device_type: native.set_stream(device_index, stream_id),
        sleep=lambda cycles: native.sleep(),
        set_sync_debug_mode=_set_sync_debug_mode,
        get_sync_debug_mode=lambda: _sync_debug_mode,
        ipc_collect=_nothing,
        custom_kernel=refusing("A custom CUDA kernel"),
        cudart=lambda: cudart,
        check_error=_check_error,
        nvtx=SimpleNamespace(**dict.fromkeys(marks, lambda *args: 0)),
        cuda_version=torch.version.cuda or CUDA_VERSION,
        nccl_version=lambda: NCCL_VERSION,
        has_nccl=lambda tensors: False,  # within one process, so DataParallel makes copies
        has_cudnn=lambda: False,
        suits_cudnn=lambda tensor: False,  # without a warning
    )


def as_bytes(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _making_storages(new: Any) -> Any:
    def make(cls: type, *args: Any, **options: Any) -> Any:
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return new(cls, *args, **options)
        content = args[0] if args else 0
        fill: Any = torch.empty if isinstance(content, int) else torch.tensor
        with cuda.without_modes():
            return fill(content, dtype=torch.uint8, device=options["device"]).untyped_storage()

    return make


def _resizing_storages(resize: Any) -> Any:
    def resize_(self: Any, size: int) -> Any:
        if self.device.type != "cuda":
            return resize(self, size)
        before = native.resize(self, size)
        if kept := min(size, before.nbytes()):
            with cuda.without_modes():
                as_bytes(self)[:kept] = as_bytes(before)[:kept]
        return self

    return resize_


class _TypedConstructor(type):
    """Stands for the likes of `torch.cuda.FloatTensor`, which a CPU build of torch refuses to call."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, device: Any = "cuda") -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device=device).new(*args)

    def __instancecheck__(cls, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.dtype == cls.dtype


def _noting_the_line(run_backward: Any) -> Any:
    @functools.wraps(run_backward)
    def noted(*args: Any, **kwargs: Any) -> Any:
        native.start_backward()
        return run_backward(*args, **kwargs)

    return noted


def _profiling_the_host(initialise: Any) -> Any:
    @functools.wraps(initialise)
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        if options.pop("use_cuda", False) | (options.pop("use_device", None) == "cuda"):
            say_once("The profiler sees only the host on emulated GPUs, so it has no GPU times.")
            options["use_cpu"] = True
        initialise(self, *args, **options)

    return __init__


def _refuse_backward(gradients: Any) -> None:
    raise RuntimeError(f"cudnn RNN backward can only be called in training mode. {GPU_REFUSES}")


def _as_in_cudnn(forward: Any) -> Any:
    @functools.wraps(forward)
    def run(layer: Any, *args: Any, **kwargs: Any) -> Any:
        result = forward(layer, *args, **kwargs)
        if not layer.training and torch.backends.cudnn.enabled:
            for part in tree_leaves(result):
                if isinstance(part, torch.Tensor) and part.is_cuda and part.grad_fn:
                    part.grad_fn.register_prehook(_refuse_backward)
        return result

    return run


def install() -> None:
    _provide_functions()
    patches.NEW_STORAGE.wrap(_making_storages)
    patches.RESIZE_STORAGE.wrap(_resizing_storages)
    if not torch.backends.cuda.is_built():
        for name, patch in patches.TYPED_CONSTRUCTORS.items():  # Tensor.type goes by the full name
            patch.replace(_TypedConstructor(f"torch.cuda.{name}", (), {"dtype": getattr(torch, name).dtype}))
    for patch in patches.RECURRENT:
        patch.wrap(_as_in_cudnn)
    patches.BACKWARD.wrap(_noting_the_line)
    patches.PROFILER.wrap(_profiling_the_host)
    os.register_at_fork(after_in_child=devices.after_fork)
