"""A plan as a DeviceMesh, and the sync fix. Production code may use this: it needs only torch."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness.backends.choice import transport_of
from harness.plan import MeshPlan, PlanError


def device() -> torch.device:
    """This rank's device: its GPU if the default group is for GPUs, else the CPU."""
    if dist.is_initialized() and transport_of(dist.get_backend_config()).device == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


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
    token = torch.zeros(1, device=mesh.device_type)
    groups = mesh.get_all_groups()
    for group in groups:
        dist.all_reduce(token, group=group)
        # NCCL can deadlock if it makes one communicator while another's kernel is in flight.
        torch.get_device_module(mesh.device_type).synchronize()
    device_ids = [token.device.index] if token.is_cuda else None
    # A barrier along each axis in turn holds a sub-mesh together without involving outsiders.
    for barrier_group in [None] if mesh.size() == dist.get_world_size() else groups:
        dist.barrier(group=barrier_group, device_ids=device_ids)


def _warm_up(mesh: DeviceMesh) -> None:
    warm_up(mesh)  # build_mesh's argument hides the name
