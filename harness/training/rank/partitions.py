"""Finds each parameter in the master copies and flat partitions of DeepSpeed and Megatron-Core."""

import sys
import weakref
from itertools import chain
from typing import Any

import torch
from torch import nn

from harness._util import heap
from harness.training.rank.parts import Contents, Part, axes_of
from harness.training.snapshot import CONTEXT, REPLICATE, SHARD, TENSOR

_megatron_optimizers: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[Any]]] = (
    weakref.WeakKeyDictionary()
)


def find_masters(model: nn.Module, contents: Contents) -> None:
    if "deepspeed" in sys.modules:
        contents.parts = [_in_deepspeed(part, model) for part in contents.parts]
        axes = {axis for part in contents.parts for axis in part.axes if axis.name in (REPLICATE, SHARD)}
        contents.data_peers.update(rank for axis in axes for rank in axis.ranks)
    if hasattr(model, "ddp_config") and hasattr(model, "dp_cp_group"):
        ddp: Any = model
        shards = _megatron_shards(model) if ddp.ddp_config.use_distributed_optimizer else None
        contents.parts = [_in_megatron(part, ddp, shards) for part in contents.parts]
        data, tensor = (axes_of(("", group, False)) for group in (ddp.dp_group, ddp.tp_group))
        contents.data_peers = set(data[0].ranks) if data else set()
        contents.tensor_peers = tensor[0].ranks if tensor else ()


def _moved(part: Part, master: torch.Tensor | None, offset: int, start: int, stop: int) -> Part:
    """`master` is None where other ranks hold all of it."""
    own = part.holder
    shape = part.flat[0] if part.flat else tuple(getattr(own, "ds_shape", own.shape))
    holder = torch.empty(0, dtype=torch.float32, device="cpu") if master is None else master
    return part._replace(holder=holder, leaf=id(own), working=own, flat=(shape, offset, start, stop))


def _in_deepspeed(part: Part, engine: Any) -> Part:
    own: Any = part.holder
    private = part.private or not getattr(own, "allreduce", True)  # an expert
    if hasattr(own, "ds_tensor"):  # stage 3
        group, size = own.ds_process_group, own.ds_tensor.ds_numel
        start, stop = (min(own.ds_numel, size * (group.rank() + more)) for more in (0, 1))
        master, offset = own.ds_tensor, 0
        if (zero := getattr(own, "_z3_optimizer", None)) and own.requires_grad:
            index, offset, _ = zero.grad_position[zero.get_param_id(own)]
            master = zero.fp32_partitioned_groups_flat[index]
        moved = _moved(part, master, offset, start, stop)
        return moved._replace(axes=axes_of((SHARD, group, True)), working=None)
    if hasattr(own, "_hp_mapping"):  # stages 1 and 2
        part = part._replace(axes=axes_of((SHARD, vars(own).get("_dp_group"), True)), private=private)
        if (found := own._hp_mapping) is None:
            return _moved(part, None, 0, 0, 0)
        zero, span = engine.__dict__.get("optimizer"), found.lp_fragment_address
        masters = getattr(zero, "single_partition_of_fp32_groups", None)
        if masters := masters or getattr(zero, "fp32_groups_flat_partition", None):
            master, offset = masters[found.param_group_index], found.hp_fragment_address.start
            return _moved(part, master, offset, span.start, span.start + span.numel)
    elif not private and (group := engine.__dict__.get("data_parallel_group")):
        return part._replace(axes=part.axes or axes_of((REPLICATE, group, False)))
    return part._replace(private=private)


def _megatron_shards(model: nn.Module) -> dict[int, tuple[torch.Tensor, Any]]:
    """By a parameter's identity, what the distributed optimizer holds of it, and which range that is."""
    if not _megatron_optimizers.get(model) and (
        module := sys.modules.get("megatron.core.optimizer.distrib_optimizer")
    ):
        _megatron_optimizers[model] = list(map(weakref.ref, heap.instances(module.DistributedOptimizer)))
    shards = {}
    for zero in filter(None, (each() for each in _megatron_optimizers.get(model, ()))):
        owns = [*getattr(zero, "model_fp32_groups", ()), *getattr(zero, "model_float16_groups", ())]
        masters = [*zero.shard_fp32_groups, *zero.shard_fp32_from_float16_groups] if owns else []
        for own, master in zip(chain(*owns), chain(*masters), strict=True):
            if master is not None:
                shards[id(own)] = master, zero._get_model_param_range_map(own)["param"]
    return shards


def _in_megatron(part: Part, ddp: Any, shards: dict[int, tuple[torch.Tensor, Any]] | None) -> Part:
    own: Any = part.holder
    data = REPLICATE if shards is None else SHARD
    if not getattr(own, "allreduce", True):  # an expert
        part = part._replace(axes=axes_of((data, ddp.expt_dp_group, data == SHARD)), private=True)
    else:
        is_split = getattr(own, "tensor_model_parallel", False) and ddp.tp_group.size() > 1
        context = ddp.dp_cp_group if ddp.dp_cp_group.size() > ddp.dp_group.size() else None
        groups = (data, ddp.dp_group, data == SHARD), (CONTEXT, context, False)
        part = part._replace(axes=axes_of(*groups, (TENSOR, ddp.tp_group, is_split)))
        if is_split:
            shape, block = list(own.shape), [(0, size) for size in own.shape]
            size, rank = shape[own.partition_dim], ddp.tp_group.rank()
            shape[own.partition_dim] *= ddp.tp_group.size()
            block[own.partition_dim] = size * rank, size * (rank + 1)
            part = part._replace(flat=(tuple(shape), 0, 0, own.numel()), block=tuple(block))
    if shards and own.requires_grad:
        master, span = shards.get(id(own), (None, None))
        return _moved(part, master, 0, *((span.start, span.end) if span else (0, 0)))
    master = getattr(own, "main_param", None)
    return part if master is None else _moved(part, master, 0, 0, own.numel())
