"""Follows the optimizer's steps, so that the peak has a step and each block a use."""

import gc
import os
import pickle
import resource
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness._torch import cuda
from harness._util.frames import Site
from harness.emulation import devices, memory, shapes, snapshots
from harness.emulation.models import MIB
from harness.emulation.runtime import Line, native
from harness.emulation.usage import USES, Holdings, Usage

_HISTORY = 1_000_000  # events; the viewer cannot open many more
_WORTH_A_SEARCH = 64 * MIB  # for parameters that no optimizer has, which takes a pass over all objects
_steps: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_step, _blocks_then = 1, 0
_others: dict[int, int] = {}
_snapshot_folder: Path | None = None


def configure(snapshot_folder: Any) -> None:
    global _snapshot_folder
    _snapshot_folder = Path(snapshot_folder).absolute() if snapshot_folder else None
    if _snapshot_folder:
        snapshots.record(_HISTORY, clear=True)


def _label(values: Iterable[Any], use: str) -> None:
    tensors = [cuda.local_part(each) for each in values if isinstance(each, torch.Tensor)]
    native.label([each for each in tensors if each.is_cuda], USES.index(use))


def _label_parameters(parameters: list[Any]) -> None:
    _label(parameters, "weights")
    _label((each.grad for each in parameters if each.is_leaf), "gradients")


def _search_for_parameters(*_: Any) -> None:
    if any(memory.stat(device, "allocated_bytes").highest > _WORTH_A_SEARCH for device in devices.first_uses):
        found = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        _label_parameters([each for each in found if isinstance(each, torch.nn.Parameter)])


def _note_others() -> None:
    for device in devices.first_uses:
        _others[device] = max(_others.get(device, 0), native.held_by_others(device))


def _after_step(optimizer: Any, *arguments: Any) -> None:
    global _step
    if torch.compiler.is_compiling() or not devices.first_uses:
        return
    taken = _steps[optimizer] = _steps.get(optimizer, 0) + 1
    if taken == 1 or any(native.peak(device)[1] >= taken for device in devices.first_uses):
        _label_parameters([each for group in optimizer.param_groups for each in group["params"]])
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        _label((value for state in states for value in state.values()), "optimizer")
    if taken >= _step:
        if _step == 1:
            _search_for_parameters()
        _note_others()
        native.set_step(_step := taken + 1)


def holdings() -> Holdings | None:
    """The blocks that were there at the last call too. A number, such as a detached loss, does not count."""
    global _blocks_then
    if not devices.first_uses:
        return None
    found, _blocks_then = native.holders(_blocks_then)
    by_line: dict[Site, tuple[int, int]] = {}
    for site, blocks, size in found:
        before = by_line.get(line := Line(*site).frames[:1], (0, 0))
        by_line[line] = before[0] + blocks, before[1] + size
    device = _fullest()
    taken = devices.most_held.get(device, 0) + memory.stat(device, "allocated_bytes").highest
    return Holdings(by_line, devices.capacity() - taken - native.held_by_others(device))


def _fullest() -> int:
    return max(devices.first_uses, key=lambda each: memory.stat(each, "reserved_bytes").highest)


def _write_snapshot(*_: Any) -> None:
    """Once: at the first OOM, or else at the end."""
    global _snapshot_folder
    if folder := _snapshot_folder:
        _snapshot_folder, is_up = None, torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if is_up else os.environ.get("RANK")
        folder.mkdir(parents=True, exist_ok=True)
        name = f"process-{os.getpid()}" if rank is None else f"rank-{rank}"
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(snapshots.take()))


def finish() -> Usage | None:
    if not devices.first_uses:
        return None
    _write_snapshot()
    _note_others()
    if _step == 1:
        _search_for_parameters()
    device = _fullest()
    (allocated, step, site, uses), reserved = native.peak(device), memory.stat(device, "reserved_bytes")
    line = Line(*site)
    when = f"in backward of {line}" if line.in_backward else f"at {line}"
    if _step > 1:
        when = f"at step {step}, {when}" if step < _step else f"after the last step, {when}"
    overhead = devices.most_held.get(device, 0) + _others[device] - devices.capacity() + devices.total_memory
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(
        allocated,
        reserved.highest,
        when,
        tuple(uses),
        f"emulated {devices.model_name or 'GPU'}s",
        devices.total_memory,
        overhead,
        bool(native.allocator(device).ooms),
        resident + native.host_peak() if shapes.is_on else max(resident - allocated, 0),
        tuple(shapes.made_up),
    )


def install() -> None:
    register_optimizer_step_post_hook(_after_step)
    memory.oom_observers.extend([_write_snapshot, _search_for_parameters])
