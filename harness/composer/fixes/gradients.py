"""Sees that every parameter's gradient is reduced, clipped and applied."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from harness.composer.fixes.edits import around, swapped
from harness.composer.fixes.weights import around_sharding, around_tp
from harness.mesh.build import device
from harness.mesh.gradients import clip_grad_norm, is_mixed, local, step_mixed_groups_singly


@around_sharding
def ROOT_GRADIENTS(original: Callable[..., None], model: torch.nn.Module, config: Any, *rest: Any) -> None:
    """Composer shards the children of a ComposerModel, so nothing reduces what lies outside them.

    Such parameters stay whole, because `loss` and `eval_forward` use them outside of `forward`.
    """
    original(model, config, *rest)
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    managed = {id(parameter) for unit in units for parameter in unit.parameters()}
    groups = [None] if config.device_mesh is None else config.device_mesh.get_all_groups()
    for parameter in model.parameters():
        if id(parameter) in managed or not (parameter.is_floating_point() or parameter.is_complex()):
            continue
        parameter.data = parameter.data.to(device())
        trained = parameter.requires_grad  # a frozen one may be thawed later, and only then can it be hooked
        parameter.requires_grad_(True).register_hook(functools.partial(_averaged, groups))
        parameter.requires_grad_(trained)


def _averaged(groups: list[dist.ProcessGroup | None], gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient.clone(memory_format=torch.contiguous_format)
    for group in groups:
        dist.all_reduce(local(gradient).div_(dist.get_world_size(group)), group=group)
    return gradient


@around_tp
def TP_OPTIMIZER(original: Callable[..., None], trainer: Any, model: Any, optimizers: Any) -> None:
    """TP replaces parameters, and Composer rebinds the optimizer only around FSDP."""
    from composer.distributed.fsdp2_utils import sync_optimizer_and_model_params
    from composer.trainer import trainer as module

    if trainer.state.fsdp_config_version != 2:
        return original(trainer, model, optimizers)
    prepare = module.prepare_tp_module

    def prepare_and_rebind(*args: Any, **kwargs: Any) -> None:
        with sync_optimizer_and_model_params(trainer.state.optimizers[0], model):
            prepare(*args, **kwargs)

    with swapped(module, "prepare_tp_module", prepare_and_rebind):
        original(trainer, model, optimizers)


@around(
    "composer.algorithms.gradient_clipping.gradient_clipping:GradientClipping.apply",
    "self event state logger",
    uses="clipping_type clipping_threshold AFTER_TRAIN_BATCH",
)
def _clip_across_meshes(
    original: Callable[..., Any], clipping: Any, event: Any, state: Any, logger: Any
) -> Any:
    """torch cannot join the norms of whole tensors and DTensors, or of DTensors on different meshes."""
    if (
        event.name == "AFTER_TRAIN_BATCH"
        and state.fsdp_config_version == 2
        and clipping.clipping_type == "norm"
        and is_mixed(state.model.parameters())
    ):
        clip_grad_norm(state.model.parameters(), clipping.clipping_threshold)
        return None
    return original(clipping, event, state, logger)


@around_tp
def _step_across_meshes(original: Callable[..., None], trainer: Any, model: Any, optimizers: Any) -> None:
    if trainer.state.fsdp_config_version == 2:
        for optimizer in trainer.state.optimizers:
            optimizer.register_step_pre_hook(step_mixed_groups_singly)
    original(trainer, model, optimizers)


MIXED_MESHES = [_clip_across_meshes, _step_across_meshes]
