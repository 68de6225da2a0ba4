"""Puts `torch.cuda`, and the few parts of torch that call the CUDA runtime directly, on the emulated GPUs."""

import functools
import os
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from harness.emulation.runtime import native
from harness.emulation.streams import Event, Stream, index_of
from harness.emulation.unsupported import refusing

NCCL_VERSION = 2, 26, 2
_CUDA = 1  # as a number of c10::DeviceType
capacity = 0  # of each GPU, in bytes
_forked_after_use = False


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _lazy_init() -> None:
    if _forked_after_use:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method.")
    if not native.device_count():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda._initialized = True  # not sooner: DeviceMesh picks the rank's GPU only while this is false


def _after_fork() -> None:
    global _forked_after_use
    if torch.cuda._initialized:
        _forked_after_use = True
        native.spoil_by_forking()


def _set_device(device: int) -> None:
    _lazy_init()
    native.set_device(device)


def _exchange_device(device: int) -> int:
    if device < 0:
        return -1
    before = index_of()
    _set_device(device)
    return before


def _properties(device: Any = None) -> SimpleNamespace:
    _lazy_init()
    native.usage(index_of(device))  # refuses a GPU that is not there
    return SimpleNamespace(
        name="Emulated GPU",
        gcnArchName="Emulated GPU",
        major=8,
        minor=0,
        total_memory=capacity,
        multi_processor_count=108,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        L2_cache_size=40 << 20,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid=uuid.UUID(int=index_of(device)),
    )


def _memory_stats(device: int) -> dict[str, Any]:
    """In torch's form. Nothing is cached here, so as much is reserved as is allocated."""
    usage, pools = native.usage(device), ("all", "small_pool", "large_pool")
    zeros = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
    stats: dict[str, Any] = defaultdict(lambda: dict.fromkeys(pools, zeros))
    for name in "allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes":
        stats[name]["all"] = zeros | {"current": usage.now, "peak": usage.peak}
    for name in "allocation", "segment", "active", "inactive_split", "inactive_split_bytes":
        stats[name]["all"] = zeros
    counts = dict.fromkeys(("num_alloc_retries", "num_ooms", "num_device_alloc", "num_device_free"), 0)
    return {**stats, **counts, "oversize_allocations": zeros, "oversize_segments": zeros}


def _reset_peak(device: int) -> None:
    native.usage(device).peak = native.usage(device).now


def _memory_info(device: Any = None) -> tuple[int, int]:
    return capacity - native.usage(index_of(device)).now, capacity


def _set_fraction(fraction: float, device: int) -> None:
    native.usage(device).limit = int(fraction * capacity)


def _bindings() -> dict[str, Any]:
    """For torch._C."""
    shared = {
        "emptyCache": _nothing,
        "resetAccumulatedMemoryStats": _nothing,
        "resetAccumulatedStats": _nothing,
        "memoryStats": _memory_stats,
        "getDeviceStats": _memory_stats,
        "resetPeakMemoryStats": _reset_peak,
        "resetPeakStats": _reset_peak,
    }
    return {
        **{f"_{prefix}_{name}": own for prefix in ("cuda", "accelerator") for name, own in shared.items()},
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_getMemoryInfo": _memory_info,
        "_accelerator_emptyHostCache": _nothing,
        "_host_emptyCache": _nothing,
        "_cuda_getDevice": native.current_device,
        "_cuda_setDevice": _set_device,
        "_cuda_synchronize": native.synchronize,
        "_cuda_getCurrentStream": lambda device: (native.current_stream(device), index_of(device), _CUDA),
        "_cuda_getCurrentRawStream": native.current_stream,
        "_cuda_getDefaultStream": lambda device: (0, index_of(device), _CUDA),
        "_cuda_setStream": lambda stream_id, device_index, device_type: native.set_stream(
            device_index, stream_id
        ),
        "_cuda_setMemoryFraction": _set_fraction,
        "_cuda_getMemoryFraction": lambda device: native.usage(device).limit / capacity,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
        "_cuda_sleep": _nothing,
        "_cuda_ipc_collect": _nothing,
        "_cuda_clearCublasWorkspaces": _nothing,
        "_cuda_cudaCachingAllocator_set_allocator_settings": _nothing,
        "_cuda_memorySnapshot": refusing("A memory snapshot"),
        "_cuda_record_memory_history": refusing("A memory history"),
        "_cuda_record_memory_history_legacy": refusing("A memory history"),
        "_cuda_set_sync_debug_mode": refusing("The sync debug mode"),
        "_cuda_jiterator_compile_and_launch_kernel": refusing("A custom CUDA kernel"),
    }


def _functions() -> dict[str, Any]:
    """For torch.cuda."""
    calls = "cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister"
    cudart = SimpleNamespace(**dict.fromkeys(calls, lambda *args: 0))
    return {
        "_lazy_init": _lazy_init,
        "_lazy_call": lambda call, **kinds: call(),
        "_is_in_bad_fork": lambda: _forked_after_use,
        "is_available": lambda: native.device_count() > 0,
        "device_count": lambda: native.device_count(),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda device: _exchange_device(device),  # dynamo wants two functions
        "Stream": Stream,
        "Event": Event,
        "get_device_properties": _properties,
        "get_arch_list": lambda: ["sm_80"],
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": _memory_info,
        "cudart": lambda: cudart,
        "check_error": _nothing,
        "_get_pynvml_handler": refusing("NVML"),
        "graph_pool_handle": refusing("A CUDA graph"),
    }


def _replace_everywhere(replacements: dict[str, Any]) -> None:
    """Also in the modules that have already imported them by name."""
    originals = {name: getattr(torch.cuda, name, None) for name in replacements}
    for module in list(sys.modules.values()):
        names = vars(module) if isinstance(module, ModuleType) else {}
        names.update(
            {name: new for name, new in replacements.items() if names.get(name, 0) is originals[name]}
        )


def _patch_storages() -> None:
    storage: Any = torch.UntypedStorage
    new, resize = storage.__new__, storage.resize_

    def as_bytes(whole: Any) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=whole.device).set_(whole)

    def make(cls: type, *args: Any, **options: Any) -> Any:
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return new(cls, *args, **options)
        content = args[0] if args else 0
        fill: Any = torch.empty if isinstance(content, int) else torch.tensor
        with torch._C._DisableTorchDispatch():
            return fill(content, dtype=torch.uint8, device=options["device"]).untyped_storage()

    def resize_(self: Any, size: int) -> Any:
        if self.device.type != "cuda":
            return resize(self, size)
        before = native.resize(self, size)
        if kept := min(size, before.nbytes()):
            with torch._C._DisableTorchDispatch():
                as_bytes(self)[:kept] = as_bytes(before)[:kept]
        return self

    storage.__new__, storage.resize_ = make, resize_


class _TypedConstructor(type):
    """Stands for the likes of `torch.cuda.FloatTensor`, which a CPU build of torch refuses to call."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = "cuda") -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device=device).new(*args)

    def __instancecheck__(cls, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.dtype == cls.dtype


def _patch_typed_constructors() -> None:
    kinds: Any = torch._tensor_classes
    for kind in kinds:
        if kind.is_cuda and not kind.is_sparse:
            name = f"torch.cuda.{kind.__name__}"  # Tensor.type goes by it
            setattr(torch.cuda, kind.__name__, _TypedConstructor(name, (), {"dtype": kind.dtype}))


def _before(owner: Any, name: str, note: Callable[..., None]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def noted(*args: Any, **kwargs: Any) -> Any:
        note(*args[:1])
        return real(*args, **kwargs)

    setattr(owner, name, noted)


def install() -> None:
    seedings = torch.cuda._lazy_seed_tracker.get_calls()
    vars(torch._C).update(_bindings())
    _replace_everywhere(_functions())
    _patch_storages()
    if not torch.backends.cuda.is_built():
        _patch_typed_constructors()
    graph: Any = torch.cuda.CUDAGraph
    graph.__new__ = refusing("A CUDA graph")
    torch.cuda.nvtx._nvtx = SimpleNamespace(  # type: ignore[assignment]
        **dict.fromkeys(("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), lambda *args: 0)
    )
    torch.cuda.nccl.version = lambda: NCCL_VERSION
    torch.backends.cudnn.is_available = lambda: False
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # without a warning
    for reader in "tolist", "numpy", "__reduce_ex__":  # they read memory with no operator
        _before(torch.Tensor, reader, native.read_on_host)
    _before(torch.autograd, "_engine_run_backward", lambda *_: native.start_backward())
    os.register_at_fork(after_in_child=_after_fork)
    torch.cuda.default_generators = tuple(map(native.default_generator, range(native.device_count())))
    for seeding in filter(None, seedings):
        seeding[0]()
