"""What is known of each process group on this rank: its members, its name, and whether it was used."""

import functools
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness._torch import c10d
from harness._torch.transports import Transport, transport_of
from harness._util.calls import group_label


@dataclass(eq=False)
class Group:
    key: str  # the same on every member
    members: tuple[int, ...]  # global ranks, by rank in the group
    label: str
    config: str  # such as cpu:gloo,cuda:nccl
    is_fake: bool
    world: tuple[int, int]  # this rank, and the size, in the world that the group belongs to
    handle: "weakref.ref[dist.ProcessGroup]"
    eager: bool  # it was made with a device_id
    coalescing: bool = False
    warm: set[Transport] = field(default_factory=set)  # those on which a collective has used it

    def transport(self, device: str = "cuda") -> Transport:
        return transport_of(self.config, device)

    def timeout(self, transport: Transport) -> float | None:
        return c10d.timeout_of(self.handle(), transport.device)


_known: "weakref.WeakKeyDictionary[dist.ProcessGroup, Group]" = weakref.WeakKeyDictionary()
_times_made: Counter[str] = Counter()
_worlds_made = 0


def key_for_new(name: str, is_world: bool) -> str:
    """Count a group that is being made. Names come round again after `destroy_process_group`."""
    global _worlds_made
    if is_world:
        _worlds_made += 1
        _times_made.clear()
    _times_made[name] += 1
    return _key(name)


def start_counting() -> None:
    """Forget earlier groups, about whose number ranks that are reused may have come to differ."""
    global _worlds_made
    _worlds_made = 0
    _times_made.clear()


def _key(name: str) -> str:
    return f"{_worlds_made}/{name}/{_times_made[name]}"


def this_world() -> tuple[int, int]:
    """This rank and the world's size, from the group itself: tests often mock `dist.get_rank`."""
    world = c10d.default_group()
    return world.rank(), world.size()


def group_of(handle: dist.ProcessGroup) -> Group | None:
    """None for a group that torch.distributed did not make, whose members cannot be known."""
    if group := _known.get(handle):
        return group
    try:
        members = tuple(dist.get_process_group_ranks(handle))
        backends = dist.get_backend_config(handle)
    except (KeyError, ValueError, RuntimeError):
        return None
    _known[handle] = Group(
        key=_key(handle.group_name),
        members=members,
        label=group_label(handle.group_desc),
        config=backends,
        is_fake="fake" in backends,
        world=this_world(),
        handle=weakref.ref(handle),
        eager=handle.bound_device_id is not None,
    )
    return _known[handle]


def note_earlier_use() -> None:
    """Groups that predate the tap were used if their backend has counted a collective."""
    for handle in c10d.group_names():
        if (group := group_of(handle)) and not group.is_fake:
            group.warm.update(map(group.transport, c10d.devices_used(handle)))


def naming_the_world(make: Any) -> Any:
    """An axis that spans the world reuses the default group, whose description says nothing of it."""

    @functools.wraps(make)
    def make_and_name(mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> None:
        make(mesh, *args, **kwargs)
        if kwargs.get("_init_backend", True) and mesh.mesh_dim_names and dist.is_initialized():
            for axis, size in zip(mesh.mesh_dim_names, mesh.shape, strict=True):
                if size == this_world()[1] and (group := group_of(mesh.get_group(axis))):
                    group.label = axis

    return make_and_name
