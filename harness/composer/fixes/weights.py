"""Gives every rank the same weights before training starts."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from harness.composer.fixes.edits import around
from harness.mesh.build import device
from harness.mesh.gradients import local

around_sharding = around(
    "composer.distributed.prepare_distributed:_parallelize_model_helper",
    "model config precision fsdp_wrap_policy param_init_fn",
)
around_tp = around(
    "composer.trainer.trainer:Trainer._wrap_model_for_distributed",
    "self model optimizers",
    uses="prepare_tp_module _apply_fsdp",
)


@around_sharding
def RANK0_LOAD(original: Callable[..., None], model: torch.nn.Module, config: Any, *rest: Any) -> None:
    """Rank 0 has loaded by now. Composer passes its weights on only to ranks that are on meta."""
    if _loads_on_rank0(config):
        _copy_from_rank0(model, _count_on_meta(model))
    original(model, config, *rest)


@around_sharding
def _start_equal(original: Callable[..., None], model: torch.nn.Module, config: Any, *rest: Any) -> None:
    if _loads_on_rank0(config):
        return original(model, config, *rest)
    on_meta = _count_on_meta(model)
    _copy_from_rank0(model, on_meta)
    original(model, config, *rest)
    for name, tensor in _tensors(model).items():
        if on_meta.get(name) == dist.get_world_size():  # it got its values just now
            _copy_across_replicas(tensor)


@around_tp
def _start_equal_under_tp(original: Callable[..., None], trainer: Any, model: Any, optimizers: Any) -> None:
    """TP splits its layers before FSDP sees them, so those must be equal earlier."""
    if trainer.state.fsdp_config_version == 2 and trainer.state.tp_config is not None:
        on_meta = _count_on_meta(model)
        if any(0 < count < dist.get_world_size() for count in on_meta.values()):
            raise ValueError("With TP, build the model on meta on every rank or on none.")
        _copy_from_rank0(model, on_meta)
    original(trainer, model, optimizers)


EQUAL_REPLICAS = [_start_equal, _start_equal_under_tp]


def _loads_on_rank0(config: Any) -> bool:
    return bool(config.load_monolith_rank0_only and config.state_dict_type == "full")


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def _count_on_meta(model: torch.nn.Module) -> dict[str, int]:
    """On how many ranks each tensor has no values."""
    tensors = _tensors(model)
    counts = torch.tensor([tensor.is_meta for tensor in tensors.values()], dtype=torch.int32, device=device())
    dist.all_reduce(counts)
    return dict(zip(tensors, counts.tolist(), strict=True))


def _copy_from_rank0(model: torch.nn.Module, on_meta: dict[str, int]) -> None:
    for name, tensor in _tensors(model).items():
        if not on_meta[name] and not isinstance(tensor, DTensor):
            _broadcast(tensor, None)


def _copy_across_replicas(tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        return
    if not isinstance(tensor, DTensor):
        return _broadcast(tensor, None)
    mesh: DeviceMesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            _broadcast(local(tensor.detach()), mesh.get_group(axis))


@torch.no_grad()
def _broadcast(tensor: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    """One tensor at a time, because the whole model may fit in host memory alone."""
    if tensor.numel():
        staged = tensor.detach().to(device()).contiguous()
        dist.broadcast(staged.view(-1).view(torch.uint8), group=group, group_src=0)  # bytes suit any dtype
        if staged.data_ptr() != tensor.data_ptr():
            tensor.data = torch.empty_like(tensor).copy_(staged)  # an expanded buffer cannot be written to
