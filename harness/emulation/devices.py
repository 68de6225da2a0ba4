"""The GPUs of this process's node: which of them it sees, when CUDA starts, and what it holds on each."""

import os
import sys
import uuid
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from harness._torch import cuda
from harness._torch.patches.cuda import provide
from harness._util.frames import Origin, origin
from harness._util.wording import in_units
from harness.emulation import REAL_GPUS, models, runtime
from harness.emulation.runtime import Line, native
from harness.emulation.streams import index_of

_UNSEEDED = 67280421310721  # c10::default_rng_seed_val
OWN_GPU_FIX = (
    "Call torch.cuda.set_device(local_rank) before any other use of CUDA, and give torch.load a map_location."
)

count = 0  # on the node
model = models.UNNAMED
model_name: str | None = None
total_memory = 0
counts_overhead = True  # `gpu_memory` is what torch may take, so one context and NCCL's buffers come on top
on_start: list[Callable[[], None]] = []
first_uses: dict[int, Line] = {}
most_held: dict[int, int] = {}
_held: Counter[int] = Counter()
_node_folder: str | None = None
_seen_by_driver: list[int] | None = None
_forked_after_use = False
_own: set[int] = set()  # the node's numbers of the GPUs that this process has communicators on
_taken: set[int] = set()  # and of those that its peers have


def configure(gpus: int, name: str | None, memory: int | None, node_folder: str | None) -> None:
    global count, model, model_name, total_memory, counts_overhead, _node_folder, _seen_by_driver
    count, model, _node_folder = gpus, models.MODELS[name] if name else models.UNNAMED, node_folder
    model_name = name
    total_memory, counts_overhead = memory or model.memory, not memory
    native.set_capacity(capacity())
    native.set_devices(list(range(count)))
    provide(default_generators=(generators := tuple(map(native.default_generator, range(count)))))
    for generator in generators:
        if generator.initial_seed() == _UNSEEDED:  # as on a GPU, each process has its own
            generator.seed()
    _seen_by_driver = None
    if cuda.has_started():
        _ask_the_driver()


def capacity() -> int:
    return total_memory if counts_overhead else total_memory + model.context


def uuid_of(gpu: int) -> uuid.UUID:
    return uuid.UUID(int=(gpu + 1) << 96)


def _named_by_variable() -> list[int]:
    """CUDA stops at the first name that it does not know, and gives up at one that is repeated."""
    if (text := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or text == os.environ.get(REAL_GPUS):
        return list(range(count))
    names = {name: gpu for gpu in range(count) for name in (str(gpu), f"GPU-{uuid_of(gpu)}")}
    found: list[int] = []
    for name in map(str.strip, text.split(",")):
        if name not in names:
            break
        found.append(names[name])
    return found if len(set(found)) == len(found) else []


def visible() -> list[int]:
    """The node's number of each of this process's devices."""
    return _named_by_variable() if _seen_by_driver is None else _seen_by_driver


def _ask_the_driver() -> None:
    """From now on the variable is ignored."""
    global _seen_by_driver
    _seen_by_driver = visible()
    native.set_devices(_seen_by_driver)


def device_count() -> int:
    native.set_devices(seen := visible())
    return len(seen)


def is_available() -> bool:
    """The program's own question starts the driver. torch asks at our imports too, which must not count."""
    asker = origin(sys._getframe(1).f_code.co_filename)
    if asker in (Origin.USER, Origin.LIBRARY) and os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        _ask_the_driver()
    return device_count() > 0


def start() -> None:
    if _forked_after_use:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method.")
    if not cuda.has_started():  # not sooner: DeviceMesh picks the rank's GPU only while this is false
        _ask_the_driver()
        if not visible():
            raise RuntimeError("No CUDA GPUs are available")
        cuda.mark_started()
        for hook in on_start:
            hook()


def is_in_bad_fork() -> bool:
    return _forked_after_use


def after_fork() -> None:
    global _forked_after_use
    if cuda.has_started():
        _forked_after_use = True
        native.spoil_by_forking()


def checked(device: Any) -> int:
    start()
    if (index := index_of(device)) >= len(visible()):
        raise RuntimeError(f"CUDA error: invalid device ordinal: there is no cuda:{index}")
    return index


def make_context(device: int, line: Line) -> None:
    if device in first_uses:
        return
    if _node_folder and not first_uses:
        native.join_node(str(Path(_node_folder, "gpu-memory")))
    first_uses[device] = line
    _look_for_strays()
    hold(device, model.context)


def hold(device: int, size: int) -> None:
    """Memory outside torch's allocator, which does not empty its cache to make room for it."""
    if native.hold(device, size) + native.held_by_others(device) > capacity() and size > 0:
        native.hold(device, -size)
        raise torch.OutOfMemoryError(
            f"CUDA error: out of memory. cuda:{device} has no room for the {in_units(size)} of a "
            f"CUDA context or of NCCL's buffers, at {runtime.current_line()}. Other processes hold "
            f"{in_units(native.held_by_others(device))} of it. {OWN_GPU_FIX}"
        )
    _held[device] += size
    most_held[device] = max(most_held.get(device, 0), _held[device])


def connected(own: int, peers: list[int]) -> None:
    """A communicator shows whose GPU is whose."""
    _own.add(own)
    _taken.update(peers)
    _look_for_strays()


def _look_for_strays() -> None:
    if len(first_uses) > 1:
        for device, line in first_uses.items():
            if is_another_ranks(device):
                runtime.listener.stray(device, line)


def is_another_ranks(device: int) -> bool:
    world = dist.get_world_size() if dist.is_initialized() else 1
    ranks_here, gpu = int(os.environ.get("LOCAL_WORLD_SIZE") or world), visible()[device]
    if _own:
        return gpu not in _own and (gpu in _taken or ranks_here >= count > 1)
    local_rank = int(os.environ.get("LOCAL_RANK") or (dist.get_rank() % count if world > 1 else 0))
    # Before any collective, only the usual layout can be told from a mistake.
    return ranks_here >= count > 1 and gpu != local_rank and visible()[index_of()] in (0, local_rank)


def memory_info(device: Any = None) -> tuple[int, int]:
    make_context(index := checked(device), runtime.current_line())
    return max(capacity() - native.hold(index, 0) - native.held_by_others(index), 0), total_memory


def properties(device: Any = None) -> SimpleNamespace:
    gpu = visible()[checked(device)]
    return SimpleNamespace(
        name=model.name,
        gcnArchName=model.name,
        major=model.capability[0],
        minor=model.capability[1],
        total_memory=total_memory,
        multi_processor_count=model.multiprocessors,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=101376,
        shared_memory_per_multiprocessor=102400,
        L2_cache_size=40 << 20,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid=uuid_of(gpu),
        pci_bus_id=gpu + 1,
        pci_device_id=0,
        pci_domain_id=0,
    )
