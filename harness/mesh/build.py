"""A plan as a DeviceMesh, and the sync fix. Production code may use this: it needs only torch."""

import os
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness._torch.transports import transport_of
from harness._util import frames
from harness.mesh.plan import MeshPlan, PlanError

frames.mark(__file__, frames.Role.PROGRAM)

# NCCL connects each algorithm at its first use, and chooses one by the operation and its size.
_SIZES_BY_ALGORITHM = 1, 1 << 14, 1 << 20


def device() -> torch.device:
    """This rank's device: its GPU if the default group is for GPUs, else the CPU."""
    if dist.is_initialized() and transport_of(dist.get_backend_config()).device == "cuda":
        return torch.device("cuda", torch.cuda.current_device() or _gpu_of_a_new_thread())
    return torch.device("cpu")


def _gpu_of_a_new_thread() -> int:
    """CUDA starts each thread on GPU 0, whichever the rank has chosen."""
    index = int(os.environ.get("LOCAL_RANK", 0))
    is_main = threading.current_thread() is threading.main_thread()
    return 0 if is_main or index >= torch.cuda.device_count() else index


def build_mesh(plan: MeshPlan, warm_up: bool = True) -> DeviceMesh:
    """Make the plan's mesh on this rank's device. Every rank must call it.

    `warm_up` applies the sync fix.
    """
    if not dist.is_initialized():
        raise RuntimeError(
            "build_mesh needs the default process group: call it inside harness.run, "
            "or after torch.distributed.init_process_group"
        )
    if plan.world_size != dist.get_world_size():
        raise PlanError(
            f"the plan is for {plan.world_size} ranks ({' x '.join(map(str, plan.shape))}), "
            f"but the world has {dist.get_world_size()}"
        )
    mesh = DeviceMesh(device().type, plan.ranks, mesh_dim_names=plan.names)
    if warm_up:
        _warm_up(mesh)
    return mesh


def warm_up(mesh: DeviceMesh) -> None:
    """The sync fix: use each group of the mesh once, so that none is first used during training.

    Every rank of the mesh must call it. On other ranks it does nothing.
    """
    if mesh.get_coordinate() is None:
        return
    # NCCL can deadlock if it connects one communicator while another's kernel is in flight.
    synchronize = torch.get_device_module(mesh.device_type).synchronize
    groups, on_gpu = mesh.get_all_groups(), mesh.device_type == "cuda"
    synchronize()
    for group in groups:
        dist.all_reduce(torch.zeros(1, device=mesh.device_type), group=group)
        for size in _SIZES_BY_ALGORITHM if on_gpu else ():
            _use_as_a_step_does(group, size)
        synchronize()
    device_ids = [torch.cuda.current_device()] if on_gpu else None
    # A barrier along each axis in turn holds a sub-mesh together without involving outsiders.
    for barrier_group in [None] if mesh.size() == dist.get_world_size() else groups:
        dist.barrier(group=barrier_group, device_ids=device_ids)


def _use_as_a_step_does(group: Any, size: int) -> None:
    whole = torch.zeros(max(size // group.size(), 1) * group.size(), device="cuda")
    part = whole.new_zeros(len(whole) // group.size())
    group._allgather_base(whole, part).wait()
    group._reduce_scatter_base(part, whole).wait()
    dist.all_reduce(whole, group=group)


def _warm_up(mesh: DeviceMesh) -> None:
    warm_up(mesh)  # build_mesh's argument hides the name
