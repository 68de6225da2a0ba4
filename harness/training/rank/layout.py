"""How a model lies over the ranks, as DDP, FSDP1, FSDP2 and DTensor placements tell it."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from harness.training.pieces import Box
from harness.training.rank.shards import Shard, box_of, shard_of
from harness.training.snapshot import Ranks

_WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")


class Part(NamedTuple):
    """One of the parameters that the model was built with."""

    name: str
    holder: torch.Tensor  # what an optimizer holds for it, which under FSDP1 may hold others too
    peers: Ranks | None = None
    copy_of: int | None = None  # a lower rank, whose piece data parallelism keeps equal to this one
    private: bool = False
    adopted: bool = False  # its peers are only those of the parameters around it
    unreduced: bool = False  # FSDP2 is keeping back some of its gradient
    flat: tuple[tuple[int, ...], int, int, int] | None = None  # shape, offset in holder, start, stop
    block: Box = ()  # the part of that shape that TP left for FSDP1 to flatten

    @property
    def is_hollow(self) -> bool:
        """Whether FSDP1 has left this rank none of it."""
        return self.flat is not None and self.flat[2] == self.flat[3]

    def cut(self, tensor: torch.Tensor) -> Shard:
        """This parameter's share of its holder, or of the holder's gradient or optimizer state."""
        if self.flat is None or tensor.shape != self.holder.shape:
            return shard_of(tensor)
        shape, offset, start, stop = self.flat
        values = tensor.detach().reshape(-1)[offset : offset + stop - start]
        return Shard(values, shape, ((start, stop),), block=self.block)


@dataclass
class Layout:
    parts: list[Part] = field(default_factory=list)
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    data_peers: set[int] = field(default_factory=set)
    tensor_peers: Ranks = ()  # those that must be given the same inputs
    join: object = None  # differs for each `join` block that DDP is in


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in module.named_children() if _is_wrapping(module, name)), None)
    return module if inner is None else unwrapped(inner)


def _is_wrapping(module: nn.Module, child: str) -> bool:
    return child in _WRAPPED or (
        child == "module" and isinstance(module, DistributedDataParallel | nn.DataParallel)
    )


def layout_of(model: nn.Module, prefix: str = "") -> Layout:
    layout, modules = Layout(), list(_walk(model, prefix, None))
    known: dict[int, Part] = {}  # what FSDP knows, by the identity of what a module may hold
    flattened: set[int] = set()
    for path, module, _ in modules:
        if isinstance(module, FullyShardedDataParallel):
            layout.data_peers.update(_fsdp1_peers(module))
            if module._handle:
                flat = module._handle.flat_param
                layout.parts += _fsdp1_parts(module, path)
                flattened |= {id(each) for each in (flat, *(flat._params or ()))}
        elif isinstance(module, FSDPModule):
            for group in _fsdp2_groups(module):
                layout.data_peers.update(_members(group.mesh_info.mesh))
                known |= _fsdp2_parts(group)
        elif isinstance(module, DistributedDataParallel):
            layout.data_peers.update(dist.get_process_group_ranks(module.process_group))
            layout.join = module._join_config if module._join_config.enable else layout.join
    layout.tensor_peers = _tensor_peers([module for _, module, _ in modules])

    seen = flattened
    for path, module, ddp in modules:
        for name, value in module._parameters.items():
            if value is not None and id(value) not in seen and not nn.parameter.is_lazy(value):
                seen.add(id(value))
                part = known.get(id(value)) or Part("", value)
                layout.parts.append(_placed(part._replace(name=path + name), ddp))
        for name, buffer in module._buffers.items():
            if buffer is not None and id(buffer) not in seen:
                seen.add(id(buffer))
                layout.buffers[path + name] = buffer
    _adopt_plain_parts(layout)
    return layout


def _walk(module: nn.Module, path: str, ddp: Any) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module, with the start of its parameters' names, and the DDP that it is under."""
    ddp = module if isinstance(module, DistributedDataParallel) else ddp
    yield path, module, ddp
    for name, child in module.named_children():
        yield from _walk(child, path if _is_wrapping(module, name) else f"{path}{name}.", ddp)


def _members(mesh: Any) -> Ranks:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def _placed(part: Part, ddp: Any) -> Part:
    if isinstance(part.holder, DTensor):
        return part._replace(peers=_members(part.holder.device_mesh))
    if ddp is None:
        return part
    named = ddp.module.named_parameters() if ddp.parameters_to_ignore else ()
    if any(value is part.holder and name in ddp.parameters_to_ignore for name, value in named):
        return part._replace(private=True)
    peers = tuple(dist.get_process_group_ranks(ddp.process_group))
    return part._replace(peers=peers, copy_of=_lower(peers))


def _lower(replicas: Any) -> int | None:
    return min(replicas) if min(replicas) < dist.get_rank() else None


def _adopt_plain_parts(layout: Layout) -> None:
    """What sharding has left whole is on all the ranks that the rest of the model is on."""
    if spans := {part.peers for part in layout.parts if part.peers}:
        everyone = tuple(sorted({rank for span in spans for rank in span}))
        layout.parts = [
            part if part.peers or part.private else part._replace(peers=everyone, adopted=True)
            for part in layout.parts
        ]


def _fsdp1_peers(unit: Any) -> Ranks:
    groups = [unit.process_group, getattr(unit, "_inter_node_pg", None)]
    return tuple(sorted({rank for group in groups if group for rank in dist.get_process_group_ranks(group)}))


def _fsdp1_parts(unit: Any, path: str) -> Iterator[Part]:
    flat, peers = unit._handle.flat_param, _fsdp1_peers(unit)
    sharded = unit._handle.uses_sharded_strategy
    across = getattr(unit, "_inter_node_pg", None) if sharded else unit.process_group
    copy_of = _lower(dist.get_process_group_ranks(across)) if across else None
    for index, (name, shape, share, tp_spec) in enumerate(
        zip(flat._fqns, flat._shapes, flat._shard_param_infos, flat._param_extensions, strict=True)
    ):
        start = share.intra_param_start_idx or 0
        holder, offset = (flat._params[index], 0) if flat._params else (flat, share.offset_in_shard or 0)
        shape, block = (tp_spec.shape, box_of(tp_spec)) if tp_spec else (shape, ())
        span = tuple(shape), offset, start, start + (share.numel_in_shard or 0)
        yield Part(path + plain_name(name), holder, peers, copy_of, flat=span, block=block)


def _fsdp2_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def _fsdp2_parts(group: Any) -> dict[int, Part]:
    across = getattr(group.mesh_info, "replicate_process_group", None)
    copy_of = _lower(dist.get_process_group_ranks(across)) if across else None
    parts: dict[int, Part] = {}
    for each in group.fsdp_params:
        whole = getattr(each, "_unsharded_param", None)  # which stays in the module until it is resharded
        kept = each.unsharded_accumulated_grad, getattr(whole, "grad", None), group._partial_reduce_output
        part = Part("", each.sharded_param, copy_of=copy_of, unreduced=any(grad is not None for grad in kept))
        parts |= {id(value): part for value in (each.sharded_param, whole) if value is not None}
    return parts


def _tensor_peers(modules: list[nn.Module]) -> Ranks:
    """The mesh of the first layer that has a parallel style, unless that style expects split inputs."""
    for module in modules:
        for hook in module._forward_pre_hooks.values():
            if inspect.isfunction(hook) and hook.__module__.startswith("torch.distributed.tensor"):
                given = inspect.getclosurevars(hook).nonlocals
                style, prepare = given.get("self"), given.get("input_fn")
                layouts = getattr(style, "input_layouts", None) or getattr(prepare, "args", ())[:1]
                placements = [each for each in tree_leaves(layouts) if hasattr(each, "is_replicate")]
                whole = placements and all(placement.is_replicate() for placement in placements)
                return _members(given["device_mesh"]) if whole and "device_mesh" in given else ()
    return ()
