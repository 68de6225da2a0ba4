"""Builds the mesh that an FSDP2Config asks for, and applies the sync fix to it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness._torch import compat
from harness.composer.config.layout import Layout, with_whole_numbers
from harness.composer.fixes.config import degrees_of
from harness.composer.fixes.edits import around, is_fsdp2
from harness.composer.fixes.weights import around_sharding
from harness.intercept.average import fix_old_gloo
from harness.mesh.build import warm_up
from harness.mesh.plan import REPLICATE, SHARD, TENSOR, MeshPlan, PlanError

_around_mesh = around("composer.core.state:_create_device_mesh", "device fsdp_config tp_config")
_LAST_USE = "_harness_asked_and_built"


@_around_mesh
def PLANNED_MESH(original: Callable[..., Any], device: Any, config: Any, tp_config: Any) -> Any:
    if not is_fsdp2(config):
        return original(device, config, tp_config)
    # State overwrites config.device_mesh with what it built, which a second Trainer must not take as asked.
    asked, built = vars(config).get(_LAST_USE, (None, None))
    if not (isinstance(config.device_mesh, DeviceMesh) and config.device_mesh == built):
        asked = config.device_mesh
    plan = _plan(asked, config, tp_config)
    device_type = "cuda" if device.name == "gpu" else device.name
    if isinstance(asked, DeviceMesh) and asked.device_type != device_type:
        raise PlanError(f"device_mesh is on {asked.device_type}, but the Trainer is on {device_type}.")
    if isinstance(asked, DeviceMesh) and asked.mesh_dim_names == plan.names:
        mesh = asked
    else:
        mesh = DeviceMesh(device_type, plan.ranks, mesh_dim_names=plan.names)
    vars(config)[_LAST_USE] = asked, mesh[tuple(name for name in plan.names if name != TENSOR)]
    return mesh


@_around_mesh
def _warm_up_mesh(original: Callable[..., Any], device: Any, config: Any, tp_config: Any) -> Any:
    mesh = original(device, config, tp_config)
    if is_fsdp2(config):
        warm_up(mesh)
    return mesh


@around_sharding
def _warm_up_resharding(original: Callable[..., None], model: torch.nn.Module, *rest: Any) -> None:
    original(model, *rest)
    for mesh in compat.resharding_meshes(model):
        warm_up(mesh)


WARM_UP = [_warm_up_mesh, _warm_up_resharding]


@_around_mesh
def GLOO(original: Callable[..., Any], device: Any, config: Any, tp_config: Any) -> Any:
    """On the CPU, older torch sums FSDP2's gradients and cannot run HSDP."""
    if is_fsdp2(config) and device.name == "cpu":
        fix_old_gloo()
    return original(device, config, tp_config)


def _plan(asked: Any, config: Any, tp_config: Any) -> MeshPlan:
    grid = _grid_of(asked, tp_config is not None) if isinstance(asked, DeviceMesh) else _as_lists(asked)
    fsdp = with_whole_numbers({**degrees_of(config), "device_mesh": grid}, "FSDP2Config")
    tp = None
    if tp_config is not None:
        tp = with_whole_numbers({"tensor_parallel_degree": tp_config.tensor_parallel_degree}, "TPConfig")
    plan = Layout.of(fsdp, tp).plan(dist.get_world_size())
    if tp is None and TENSOR in plan.names:
        raise PlanError(
            f"device_mesh has a tensor axis of {plan.degree(TENSOR)}, but no TP config sets "
            f"tensor_parallel_degree: {plan.degree(TENSOR)}. Add one with a layer_plan, or drop the axis."
        )
    if tp is not None and TENSOR not in plan.names:  # State looks the axis up, even if its size is 1
        plan = MeshPlan((*plan.names, TENSOR), (*plan.shape, 1), plan.order)
    if isinstance(asked, DeviceMesh):
        _check_names(asked, plan)
    return plan


def _grid_of(mesh: DeviceMesh, has_tp: bool) -> Any:
    grid = mesh.mesh.tolist()
    if not has_tp or mesh.size() == dist.get_world_size():
        return grid
    # The FSDP slice of a larger mesh: the other ranks hold the rest of the tensor axis.
    slices: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(slices, grid)
    distinct = [grid for position, grid in enumerate(slices) if grid not in slices[:position]]
    return torch.tensor(sorted(distinct)).movedim(0, -1).tolist()


def _as_lists(value: Any) -> Any:
    """Tuples, tensors, arrays and OmegaConf's lists as plain nested lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_as_lists(item) for item in value]
    return value


def _check_names(mesh: DeviceMesh, plan: MeshPlan) -> None:
    """Axes are taken by position. Refuse a mesh whose own names say otherwise."""
    hints = {"replica": REPLICATE, "shard": SHARD, "tensor": TENSOR, "tp": TENSOR}
    axes = plan.names
    if plan.degree(REPLICATE) == 1 and len(axes) > mesh.ndim:  # the degree added an axis in front
        axes = axes[1:] if mesh.size(0) > 1 else axes
    for name, axis in zip(mesh.mesh_dim_names or (), axes, strict=False):
        meant = next((meant for hint, meant in hints.items() if hint in name.lower()), axis)
        if meant != axis:
            raise PlanError(
                f"device_mesh has the axes {mesh.mesh_dim_names}, but {name!r} stands where {axis} belongs. "
                "The order is replicate, shard, tensor, and a tensor axis needs a TP config."
            )
