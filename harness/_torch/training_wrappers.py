"""What DDP, FSDP1, FSDP2 and DTensor keep to themselves of how a model lies over the ranks."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpointing
from torch.utils._pytree import tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")  # names of a wrapper's child


class FlatShare(NamedTuple):
    """This rank's part of one of the parameters in FSDP1's flat one."""

    name: str
    holder: torch.Tensor
    offset: int  # in the holder
    shape: tuple[int, ...]
    start: int
    stop: int
    tp_spec: Any


class Fsdp2Parameter(NamedTuple):
    sharded: torch.Tensor
    whole: torch.Tensor | None  # which stays in the module until it is resharded
    mesh: Any
    unreduced: bool


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Wrappers override `named_parameters`, and ZeRO-3 gathers a parameter that is looked up by name."""
    return {name: value for name, value in module._parameters.items() if value is not None}


def own_buffers(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each with whether it is persistent."""
    for name, value in module._buffers.items():
        if value is not None:
            yield name, value, name not in module._non_persistent_buffers_set


def is_built(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def local_tensor(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def start_scale_at_one(scaler: Any) -> None:
    scaler._init_scale = 1.0


def checkpoint_activations(model: nn.Module, chosen: Any, offload: bool) -> None:
    wrapper = checkpointing.offload_wrapper if offload else checkpointing.checkpoint_wrapper
    checkpointing.apply_activation_checkpointing(model, wrapper, chosen)


def join_block(ddp: Any) -> object:
    """Differs for each `join` block that DDP is in, and is None before the first."""
    return ddp._join_config if ddp._join_config.enable else None


def fsdp1_groups(unit: Any) -> tuple[Any, Any]:
    """Those of its shards and of its replicas. Either may be None."""
    if unit.sharding_strategy.name == "NO_SHARD":
        return None, unit.process_group
    return unit.process_group, getattr(unit, "_inter_node_pg", None)


def fsdp1_flat(unit: Any) -> Any:
    return unit._handle.flat_param if unit._handle else None


def fsdp1_shares(flat: Any) -> Iterator[FlatShare]:
    for index, (name, shape, share, tp_spec) in enumerate(
        zip(flat._fqns, flat._shapes, flat._shard_param_infos, flat._param_extensions, strict=True)
    ):
        start = share.intra_param_start_idx or 0
        holder, offset = (flat._params[index], 0) if flat._params else (flat, share.offset_in_shard or 0)
        whole = tuple(tp_spec.shape if tp_spec else shape)
        yield FlatShare(name, holder, offset, whole, start, start + (share.numel_in_shard or 0), tp_spec)


def fsdp2_parameters(unit: Any) -> Iterator[Fsdp2Parameter]:
    state = unit._get_fsdp_state()
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        for each in group.fsdp_params:
            whole = getattr(each, "_unsharded_param", None)
            kept = each.unsharded_accumulated_grad, getattr(whole, "grad", None), group._partial_reduce_output
            mesh = getattr(each, "mesh_info", group.mesh_info).mesh
            yield Fsdp2Parameter(each.sharded_param, whole, mesh, any(grad is not None for grad in kept))


def mesh_of_whole_inputs(modules: list[nn.Module]) -> Any:
    """The mesh of the first layer that has a parallel style, unless that style expects split inputs."""
    for module in modules:
        for hook in module._forward_pre_hooks.values():
            if inspect.isfunction(hook) and hook.__module__.startswith("torch.distributed.tensor"):
                given = inspect.getclosurevars(hook).nonlocals
                style, prepare = given.get("self"), given.get("input_fn")
                layouts = getattr(style, "input_layouts", None) or getattr(prepare, "args", ())[:1]
                placements = [each for each in tree_leaves(layouts) if hasattr(each, "is_replicate")]
                whole = placements and all(placement.is_replicate() for placement in placements)
                return given.get("device_mesh") if whole else None
    return None
