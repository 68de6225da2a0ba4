"""What torch.distributed knows of its groups, stores and calls, but does not make public."""

import contextlib
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map as tree_map

_C10D: Any = dist.distributed_c10d
MAKES_GROUPS = _C10D._new_process_group_helper.__name__


def default_group() -> dist.ProcessGroup:
    """Unlike `dist.get_rank` and its kin, tests do not mock this."""
    group: dist.ProcessGroup = _C10D._get_default_group()
    return group


def default_store() -> dist.Store:
    store: dist.Store = _C10D._get_default_store()
    return store


def root_of(store: Any) -> Any:
    """The store below any prefixes."""
    return getattr(store, "_underlying_non_prefix_store", store)


def group_names() -> dict[dist.ProcessGroup, str]:
    return dict(_C10D._world.pg_names)


def backend_of(group: Any, device: str) -> Any:
    return group._get_backend(torch.device(device))


def timeout_of(group: Any, device: str) -> float | None:
    try:
        backend = backend_of(group, device)
        return float(getattr(backend, "wrapped_pg", backend).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):  # destroyed, or a backend without options
        return None


def devices_used(group: Any) -> list[str]:
    """The kinds of device whose backend has counted a collective."""
    kinds = [device.type for device in group._device_types]
    return [kind for kind in kinds if backend_of(group, kind)._get_sequence_number_for_group() > 0]


def source_rank(work: dist.Work) -> int:
    """In its group, whom a receive from any rank has heard from."""
    return work._source_rank()


def abort_every_group() -> None:
    with contextlib.suppress(RuntimeError, AssertionError, ValueError):  # already gone
        _C10D._abort_process_group()


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def is_in_a_call(frame: FrameType) -> bool:
    """Whether a thread that is in native code below this frame is inside one of c10d's operations."""
    if frame.f_globals is vars(torch._ops):
        return "c10d" in str(frame.f_locals.get("self"))
    return frame.f_globals is vars(_C10D)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def connects_at_once(group: Any) -> bool:
    """Whether making it waited for every member, as gloo does, and NCCL with a `device_id`."""
    return torch.device("cpu") in group._device_types or group.bound_device_id is not None
