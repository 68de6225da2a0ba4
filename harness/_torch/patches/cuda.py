"""What the emulated GPU changes. Each role has a plain name, under which the emulation provides it."""

import sys
from types import ModuleType
from typing import Any

from harness._torch.patches.patch import Patch

_ROLES: dict[str, list[Patch]] = {}


def _roles(prefix: str, reason: str, versions: str = ">=2.7", /, **names: str) -> None:
    for role, name in names.items():
        _ROLES.setdefault(role, []).append(Patch(f"{prefix}{name}", reason, versions))


def _public(prefix: str, reason: str, *names: str) -> None:
    _roles(prefix, reason, **{name: name for name in names})


_RUNTIME = "It calls the CUDA runtime, and only a CUDA build has it."
_ALLOCATOR = "It asks torch's CUDA allocator, which the emulation models."
_roles(
    "torch._C:_cuda_",
    _RUNTIME,
    current_device="getDevice",
    set_device="setDevice",
    synchronize="synchronize",
    current_stream="getCurrentStream",
    raw_stream="getCurrentRawStream",
    default_stream="getDefaultStream",
    set_stream="setStream",
    can_access_peer="canDeviceAccessPeer",
    sleep="sleep",
    ipc_collect="ipc_collect",
    set_sync_debug_mode="set_sync_debug_mode",
    get_sync_debug_mode="get_sync_debug_mode",
    custom_kernel="jiterator_compile_and_launch_kernel",
)
_roles(
    "torch._C:_cuda_",
    _ALLOCATOR,
    empty_cache="emptyCache",
    stats="memoryStats",
    reset_peaks="resetPeakMemoryStats",
    reset_totals="resetAccumulatedMemoryStats",
    set_fraction="setMemoryFraction",
    get_fraction="getMemoryFraction",
    allocator_name="getAllocatorBackend",
    clear_workspaces="clearCublasWorkspaces",
    snapshot="memorySnapshot",
    record_history="record_memory_history",
    record_history_by_flags="record_memory_history_legacy",
    allocate_raw="cudaCachingAllocator_raw_alloc",
    free_raw="cudaCachingAllocator_raw_delete",
    on_oom="attach_out_of_memory_observer",
)
_roles("torch._C:_cuda_", _ALLOCATOR, "<2.9", configure="cudaCachingAllocator_set_allocator_settings")
_roles(
    "torch._C:_accelerator_",
    _ALLOCATOR,
    ">=2.13",
    empty_cache="emptyCache",
    stats="getDeviceStats",
    reset_peaks="resetPeakStats",
    reset_totals="resetAccumulatedStats",
    has_allocator="isAllocatorInitialized",
    mem_get_info="getMemoryInfo",
    empty_host_cache="emptyHostCache",
    configure="setAllocatorSettings",
)
_roles("torch._C:", _ALLOCATOR, ">=2.13", empty_host_cache="_host_emptyCache")
_roles(
    "torch._C:",
    "DataParallel's copies are in CUDA builds only.",
    broadcast="_broadcast",
    broadcast_all="_broadcast_coalesced",
    broadcast_into="_broadcast_out",
    scatter="_scatter",
    scatter_into="_scatter_out",
    gather="_gather",
    gather_into="_gather_out",
)
_roles(
    "torch.cuda:",
    "It would start the real driver.",
    start="_lazy_init",
    call_once_started="_lazy_call",
    is_in_bad_fork="_is_in_bad_fork",
    exchange_device="_exchange_device",
    maybe_exchange_device="_maybe_exchange_device",
)
_public("torch.cuda:", _RUNTIME, "is_available", "device_count", "get_device_properties", "get_arch_list")
_public("torch.cuda:", _RUNTIME, "is_bf16_supported", "cudart", "check_error", "Stream", "Event")
_public("torch.cuda:", _RUNTIME, "CUDAGraph", "graph_pool_handle", "is_current_stream_capturing")
_public("torch.cuda:", _RUNTIME, "default_generators", "ExternalStream")
_public("torch.cuda:", _ALLOCATOR, "mem_get_info", "MemPool", "use_mem_pool", "list_gpu_processes")
_public("torch.cuda:", "It asks NVML.", "utilization", "memory_usage", "device_memory_used")
_public("torch.cuda:", "It asks NVML.", "temperature", "power_draw", "clock_rate")
_roles("torch.cuda:", _RUNTIME, nvtx="nvtx._nvtx", nccl_version="nccl.version", has_nccl="nccl.is_available")
_roles("torch:", "Libraries parse it, and a CPU build has None.", cuda_version="version.cuda")
_roles("torch.backends.cudnn:", "There is no cuDNN.", has_cudnn="is_available", suits_cudnn="is_acceptable")
_roles("torch:", "Inductor would generate CUDA.", inductor="_TorchCompileInductorWrapper.__call__")
_roles(
    "torch._C._distributed_c10d:",
    "The emulated NCCL has its own Flight Recorder.",
    dump_trace="_dump_nccl_trace",
    dump_trace_as_json="_dump_nccl_trace_json",
)
_roles("torch.distributed.distributed_c10d:", "A CPU build has no NCCL.", nccl_is_built="_NCCL_AVAILABLE")
_roles("torch.distributed.distributed_c10d:", "A CPU build has None.", nccl_timeout="default_pg_nccl_timeout")

NEW_STORAGE, RESIZE_STORAGE = (
    Patch(f"torch:UntypedStorage.{name}", "It would use CUDA's allocator.") for name in ("__new__", "resize_")
)
TYPED_CONSTRUCTORS = {
    f"{kind}Tensor": Patch(f"torch.cuda:{kind}Tensor", "A CPU build refuses to call it.")
    for kind in ("Byte", "Char", "Short", "Int", "Long", "Bool", "Half", "BFloat16", "Float", "Double")
}
TO_LIST, TO_NUMPY, PICKLE = (
    Patch(f"torch:Tensor.{name}", "It reads memory with no operator.")
    for name in ("tolist", "numpy", "__reduce_ex__")
)
BACKWARD = Patch("torch.autograd:_engine_run_backward", "Autograd's threads have none of the user's frames.")
PROFILER = Patch("torch.autograd.profiler:profile.__init__", "It would time kernels with CUDA's events.")
RECURRENT = [
    Patch(f"torch.nn:{name}.forward", "cuDNN would run it, and has a rule of its own.")
    for name in ("RNN", "LSTM", "GRU")
]
FLEX_ATTENTIONS_TORCH = Patch(
    "torch._higher_order_ops.flex_attention:torch", "Uncompiled, it uploads a constant, and so waits."
)
SAVE, LOAD = (Patch(f"torch:{name}", "On shapes alone there is no data.") for name in ("save", "load"))


def provide(**implementations: Any) -> None:
    """Also in modules that have imported the original by name. A name that this torch lacks is harmless."""
    renamed = {}
    for role, value in implementations.items():
        for patch in _ROLES[role]:
            owner, name = patch.locate()
            if callable(original := getattr(owner, name, None)) and isinstance(owner, ModuleType):
                renamed[name, id(original)] = original, value
            setattr(owner, name, value)
    names = {name for name, _ in renamed}
    for module in list(sys.modules.values()) if names else ():
        held = vars(module) if isinstance(module, ModuleType) else {}
        for name in names & held.keys():
            if found := renamed.get((name, id(held[name]))):
                held[name] = found[1]
