"""`torch.cuda.memory` on the model of the caching allocator in allocator.h."""

import contextlib
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness._torch import cuda
from harness._torch.patches.cuda import provide
from harness._util import timing
from harness._util.wording import in_units
from harness.emulation import devices, graphs, snapshots
from harness.emulation.models import MIB
from harness.emulation.runtime import Line, native

# In the order of `Allocator::Kind`.
STATS = (
    "allocation",
    "allocated_bytes",
    "active",
    "active_bytes",
    "segment",
    "reserved_bytes",
    "requested_bytes",
)
_POOLS = "all", "small_pool", "large_pool"
_FIELDS = "current", "peak", "allocated", "freed"
_NO_LIMIT, _POWERS, _MOST_HOLDERS = 2**63 - 1, 16, 5
_WITHOUT_EFFECT = ("pinned_", "release_lock_on_", "graph_capture_record_stream_reuse", "throw_on_")
_SWITCHES = "expandable_segments", "release_lock_on_cudamalloc", "pinned_use_cuda_host_register"
_raw: dict[int, torch.Tensor] = {}
_times_emptied: Counter[int] = Counter()
_max_split = _NO_LIMIT
oom_observers: list[Callable[..., None]] = []


def stat(device: int, name: str) -> Any:
    return native.allocator(device).stat(STATS.index(name), 0)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Nothing is allocated or counted meanwhile, so a tensor that is freed late adds to no peak."""
    native.pause_allocator(timing.ALLOCATOR_PAUSE)
    try:
        yield
    finally:
        native.pause_allocator(0)


def _stats(device: int) -> dict[str, Any]:
    allocator = native.allocator(devices.checked(device))
    found: dict[str, Any] = {
        name: {
            pool: {field: getattr(allocator.stat(kind, number), field) for field in _FIELDS}
            for number, pool in enumerate(_POOLS)
        }
        for kind, name in enumerate(STATS)
    }

    def level(amount: int) -> dict[str, int]:  # these have no history
        return {"current": amount, "peak": amount, "allocated": amount, "freed": 0}

    for name, by_pool in zip(("inactive_split", "inactive_split_bytes"), allocator.splinters(), strict=True):
        found[name] = dict(zip(_POOLS, map(level, [sum(by_pool), *by_pool]), strict=True))
    return found | {
        "num_alloc_retries": allocator.retries,
        "num_ooms": allocator.ooms,
        "num_sync_all_streams": allocator.retries + _times_emptied[device],
        "num_device_alloc": found["segment"]["all"]["allocated"],
        "num_device_free": found["segment"]["all"]["freed"],
        "max_split_size": -1 if _max_split == _NO_LIMIT else _max_split,
        "oversize_allocations": level(0),
        "oversize_segments": level(0),
    }


def _each_stat(device: int) -> list[Any]:
    allocator = native.allocator(devices.checked(device))
    return [allocator.stat(kind, pool) for kind in range(len(STATS)) for pool in range(len(_POOLS))]


def _reset_peaks(device: int) -> None:
    for each in _each_stat(device):
        each.peak = each.current


def _reset_totals(device: int) -> None:
    for each in _each_stat(device):
        each.allocated = each.freed = 0
    native.allocator(device).retries = native.allocator(device).ooms = 0


def _empty_cache() -> None:
    for device in devices.first_uses:
        native.allocator(device).empty_cache()
    _times_emptied.update(range(devices.count))


def _set_fraction(fraction: float, device: int) -> None:
    native.allocator(device).limit = _NO_LIMIT if fraction >= 1 else int(fraction * devices.total_memory)


def _divisions(value: str) -> list[int]:
    """`4`, or `[256:1,512:2,>:8]` with sizes in MiB."""
    pairs = re.findall(r"(\d+|>)\s*:\s*(\d+)", value) if value.startswith("[") else [(">", value)]
    found, start = [0] * _POWERS, 0
    for size, parts in pairs:
        if int(parts) & (int(parts) - 1) or (size != ">" and int(size).bit_count() != 1):
            raise RuntimeError("For roundups, the divisions and the intervals have to be powers of 2")
        end = _POWERS if size == ">" else min(int(size).bit_length(), _POWERS)
        start = start if size == ">" or not start else end - 1
        found[start:end], start = [int(parts)] * (end - start), end
    return found


def configure(text: str) -> None:
    """The settings of PYTORCH_CUDA_ALLOC_CONF."""
    global _max_split
    given = dict(re.findall(r"(\w+)\s*:?\s*(\[[^\]]*\]|[^,\s]*)", text))
    large = int(given.pop("large_segment_size_mb", 20)) * MIB
    split, rounding = given.pop("max_split_size_mb", None), int(given.pop("max_non_split_rounding_mb", 20))
    expandable, threshold = (
        given.pop("expandable_segments", "False"),
        given.pop("garbage_collection_threshold", 0),
    )
    divisions = _divisions(given.pop("roundup_power2_divisions", "0"))
    if fraction := given.pop("per_process_memory_fraction", None):
        for device in range(len(devices.visible())):
            _set_fraction(float(fraction), device)
    given.pop("backend", None)
    if unknown := [name for name in given if not name.startswith(_WITHOUT_EFFECT)]:
        raise RuntimeError(f"Unrecognized CachingAllocator option: {unknown[0]}")
    for name, value in (given | {"expandable_segments": expandable}).items():
        if name in _SWITCHES and value not in ("True", "False"):
            raise RuntimeError(f"Expected a single True/False argument for {name}")
    if given.get("pinned_num_register_threads", "1") not in {str(2**power) for power in range(8)}:
        raise RuntimeError("pinned_num_register_threads has to be a power of 2, and at most 128")
    if (split and int(split) * MIB < large) or (threshold and not 0 < float(threshold) < 1):
        raise RuntimeError(
            "CachingAllocator option max_split_size_mb or garbage_collection_threshold is out of range"
        )
    _max_split = int(split) * MIB if split else _NO_LIMIT
    native.set_allocator(expandable == "True", large, _max_split, rounding * MIB, float(threshold), divisions)


def _start() -> None:
    configure(os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or "")
    _clear_workspaces()


def _clear_workspaces() -> None:
    """The next ones have the sizes of parseChosenWorkspaceSize."""
    native.clear_workspaces()
    asked = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    usual = 32 * MIB if devices.model.capability >= (9, 0) else 8 * MIB + 128 * 1024
    light = int(os.environ.get("CUBLASLT_WORKSPACE_SIZE") or 1024) * 1024
    native.set_workspaces(
        sum(int(size) * int(count) * 1024 for size, count in asked) if asked else usual, light
    )


def out_of_memory(device: int, wanted: int, site: Any) -> str:
    allocated, reserved = (stat(device, name).current for name in ("allocated_bytes", "reserved_bytes"))
    (free, total), limit = devices.memory_info(device), native.allocator(device).limit
    for observer in oom_observers:
        observer(device, wanted, total, free)
    asked = in_units(wanted) if wanted < 2**60 else "more than 1EB memory"
    lines = [
        f"CUDA out of memory. Tried to allocate {asked}. "  # in torch's words, which programs search for
        f"GPU {device} has a total capacity of {in_units(total)} of which {in_units(free)} is "
        f"free. This process has {in_units(allocated)} allocated, and {in_units(reserved - allocated)} "
        "reserved but unallocated.",
        f"The GPU is emulated, and the allocation is at {Line(*site)}.",
    ]
    if limit != _NO_LIMIT:
        lines.append(f"It is allowed {in_units(limit)}.")
    if others := native.held_by_others(device):
        whose = "It is another rank's GPU, and other" if devices.is_another_ranks(device) else "Other"
        lines.append(f"{whose} processes hold {in_units(others)} of cuda:{device}. {devices.OWN_GPU_FIX}")
    elif reserved > allocated and reserved - allocated + free >= wanted and limit == _NO_LIMIT:
        lines.append("It is in pieces. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
    held: Counter[str] = Counter()
    for made_at, _, size, *_ in native.blocks(device):
        held[str(Line(*made_at))] += size
    if held:
        lines.append("Most of it was allocated at:")
    return "\n".join(
        lines + [f"  {in_units(size):>11}  {line}" for line, size in held.most_common(_MOST_HOLDERS)]
    )


class MemPool:
    def __init__(self, allocator: Any = None, *settings: Any, **options: Any) -> None:
        self.id, self.allocator, self.users = graphs.new_pool(), allocator, 1
        pools = native.allocator(devices.checked(None))
        pools.use_pool(self.id[1], 1)
        weakref.finalize(self, lambda number: (pools.use_pool(number, -1), pools.empty_cache()), self.id[1])

    def use_count(self) -> int:
        return self.users

    def snapshot(self, include_traces: bool = True) -> list[dict[str, Any]]:
        return [each for each in snapshots.take()["segments"] if each["segment_pool_id"] == self.id]


@contextlib.contextmanager
def _use_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    before, pool.users = native.set_pool(pool.id[1]), pool.users + 1
    try:
        yield
    finally:
        native.set_pool(before)
        pool.users -= 1


def _allocate_raw(size: int, stream: int) -> int:
    if size < 0:
        raise ValueError(f"Invalid memory size: {size}")
    with cuda.without_modes():
        block = torch.empty(size, dtype=torch.uint8, device="cuda")
    _raw[block.data_ptr()] = block
    return block.data_ptr()


def install() -> None:
    devices.on_start.append(_start)
    provide(
        stats=_stats,
        reset_peaks=_reset_peaks,
        reset_totals=_reset_totals,
        empty_cache=_empty_cache,
        empty_host_cache=lambda: None,
        set_fraction=_set_fraction,
        get_fraction=lambda device: min(native.allocator(device).limit / devices.total_memory, 1.0),
        allocator_name=lambda: "native",
        has_allocator=lambda: True,
        configure=configure,
        clear_workspaces=_clear_workspaces,
        allocate_raw=_allocate_raw,
        free_raw=lambda start: _raw.pop(start, None) is None,
        on_oom=oom_observers.append,
        MemPool=MemPool,
        use_mem_pool=_use_pool,
        snapshot=lambda *which: snapshots.take(),
        record_history=lambda kind, context, stacks, most, clear=False, *more: snapshots.record(
            most if kind == "all" else 0, clear or not kind
        ),
        record_history_by_flags=lambda on, context, most, *more: snapshots.record(most if on else 0, not on),
    )
