"""The parameters that a model was built with, and how its wrappers and meshes lay each over the ranks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from harness._torch import training_wrappers as wrappers
from harness.training.pieces import Box
from harness.training.rank.shards import Shard, box_of, shard_of
from harness.training.ranksets import Ranks
from harness.training.snapshot import CONTEXT, EXPERT, REPLICATE, SHARD, TENSOR, Axis

# By name, so that those of DeepSpeed and Megatron need no import.
_HAVE_A_MODULE = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "Float16Module"}
_AXIS_WORDS = {
    CONTEXT: {"cp", "context", "sp", "seq", "sequence", "ulysses"},
    EXPERT: {"ep", "expert", "experts"},
    TENSOR: {"tp", "tensor", "etp", "mp", "model"},
}
_DATA_WORDS = {"dp", "ddp", "fsdp", "data", "replicate", "shard"}


class Part(NamedTuple):
    name: str
    holder: torch.Tensor  # what an optimizer holds for it, which may hold others too
    axes: tuple[Axis, ...] = ()
    module: int = 0  # the identity of the one that it is in
    leaf: int = 0  # the identity of what stands for it in autograd's graph, if not the holder
    working: torch.Tensor | None = None  # what the model uses, if the holder is a master copy
    private: bool = False  # ranks are meant to have their own
    unreduced: bool = False  # FSDP2 is keeping back some of its gradient
    flat: tuple[tuple[int, ...], int, int, int] | None = None  # shape, offset in holder, start, stop
    block: Box = ()  # the part of that shape that TP left to be flattened

    @property
    def is_hollow(self) -> bool:
        """Whether a flat partition has left this rank none of it."""
        return self.flat is not None and self.flat[2] == self.flat[3]

    def cut(self, tensor: torch.Tensor) -> Shard:
        """This parameter's share of its holder, or of the holder's gradient or optimizer state."""
        if self.flat is None or tensor.shape != self.holder.shape:
            return shard_of(tensor)
        shape, offset, start, stop = self.flat
        values = tensor.detach().reshape(-1)[offset : offset + stop - start]
        return Shard(values, shape, ((start, stop),), block=self.block)


@dataclass
class Contents:
    parts: list[Part] = field(default_factory=list)
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    caches: set[str] = field(default_factory=set)  # the buffers that no checkpoint holds
    data_peers: set[int] = field(default_factory=set)
    tensor_peers: Ranks = ()  # those that must be given the same inputs
    join: object = None


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in wrappers.WRAPPED)


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in module.named_children() if _is_wrapping(module, name)), None)
    return module if inner is None else unwrapped(inner)


def _is_wrapping(module: nn.Module, child: str) -> bool:
    if child != "module":
        return child in wrappers.WRAPPED
    return any(kind.__name__ in _HAVE_A_MODULE for kind in type(module).__mro__)


def contents_of(model: nn.Module, prefix: str = "") -> Contents:
    contents, modules = Contents(), list(_walk(model, prefix, None))
    known: dict[int, Part] = {}  # what FSDP2 knows, by the identity of what a module may hold
    seen: set[int] = set()
    for path, module, _ in modules:
        if isinstance(module, FullyShardedDataParallel):
            if (flat := wrappers.fsdp1_flat(module)) is not None:
                contents.parts += (parts := list(_fsdp1_parts(module, flat, path)))
                seen |= {id(flat), *(id(part.holder) for part in parts)}
        elif isinstance(module, FSDPModule):
            known |= _fsdp2_parts(module)
        elif isinstance(module, DistributedDataParallel):
            contents.join = wrappers.join_block(module) or contents.join
    for path, module, ddp in modules:
        for name, value in wrappers.own_parameters(module).items():
            if id(value) not in seen and not nn.parameter.is_lazy(value):
                seen.add(id(value))
                part = known.get(id(value)) or _placed(value, ddp)
                contents.parts.append(part._replace(name=path + name, module=id(module)))
        for name, buffer, persistent in wrappers.own_buffers(module):
            if id(buffer) not in seen:
                seen.add(id(buffer))
                contents.buffers[path + name] = buffer
                if not persistent:
                    contents.caches.add(path + name)
    axes = {axis for part in contents.parts for axis in part.axes}
    contents.data_peers = {rank for axis in axes if axis.name in (REPLICATE, SHARD) for rank in axis.ranks}
    if (mesh := wrappers.mesh_of_whole_inputs([module for _, module, _ in modules])) is not None:
        contents.tensor_peers = tuple(sorted(mesh.mesh.flatten().tolist()))
    return contents


def _walk(module: nn.Module, path: str, ddp: Any) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module, with the start of its parameters' names, and the DDP that it is under."""
    ddp = module if isinstance(module, DistributedDataParallel) else ddp
    yield path, module, ddp
    for name, child in module.named_children():
        yield from _walk(child, path if _is_wrapping(module, name) else f"{path}{name}.", ddp)


def axes_of(*groups: tuple[str, Any, bool]) -> tuple[Axis, ...]:
    """From (name, process group or None, whether it splits)."""
    return tuple(
        Axis(name, tuple(sorted(dist.get_process_group_ranks(group))), splits)
        for name, group, splits in groups
        if group is not None and group.size() > 1
    )


def _mesh_axes(tensor: Any, data_axes: int = 0) -> tuple[Axis, ...]:
    """Of a DTensor or its spec. The first `data_axes` of its mesh are FSDP's."""
    mesh, groups = tensor.device_mesh, []
    for index, placement in enumerate(tensor.placements if mesh.get_coordinate() is not None else ()):
        words = set(re.split(r"[\W_]", mesh.mesh_dim_names[index].lower() if mesh.mesh_dim_names else ""))
        splits, is_data = not placement.is_replicate(), index < data_axes
        named = [name for name, usual in _AXIS_WORDS.items() if words & usual]
        if (is_data and CONTEXT not in named) or (words & _DATA_WORDS and not named):
            named = [SHARD if splits else REPLICATE]
        groups.append(((named or [TENSOR])[0], mesh.get_group(index), splits))
    return axes_of(*groups)


def _placed(value: torch.Tensor, ddp: Any) -> Part:
    if isinstance(value, DTensor):
        return Part("", value, _mesh_axes(value))
    if ddp is None:
        return Part("", value)
    named = ddp.module.named_parameters() if ddp.parameters_to_ignore else ()
    if any(each is value and name in ddp.parameters_to_ignore for name, each in named):
        return Part("", value, private=True)
    return Part("", value, axes_of((REPLICATE, ddp.process_group, False)))


def _fsdp1_parts(unit: Any, flat: torch.Tensor, path: str) -> Iterator[Part]:
    shards, replicas = wrappers.fsdp1_groups(unit)
    axes = axes_of((REPLICATE, replicas, False), (SHARD, shards, True))
    for share in wrappers.fsdp1_shares(flat):
        tp_axes, block = (_mesh_axes(share.tp_spec), box_of(share.tp_spec)) if share.tp_spec else ((), ())
        span = share.shape, share.offset, share.start, share.stop
        name = path + plain_name(share.name)
        yield Part(name, share.holder, axes + tp_axes, leaf=id(flat), flat=span, block=block)


def _fsdp2_parts(unit: Any) -> dict[int, Part]:
    parts: dict[int, Part] = {}
    for sharded, whole, mesh, unreduced in wrappers.fsdp2_parameters(unit):
        leaf = 0 if whole is None else id(whole)
        part = Part("", sharded, _mesh_axes(sharded, mesh.ndim), leaf=leaf, unreduced=unreduced)
        parts |= {id(sharded): part, leaf: part}
    return parts
