"""The reference subject: FSDP2, HSDP and TP in plain torch."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from harness._torch import compat
from harness._torch.training_wrappers import checkpoint_activations
from harness.composer.subjects import reference_files, reference_fsdp1
from harness.composer.subjects.protocol import TRY_FSDP1, Limit, Settings
from harness.mesh.build import device, warm_up
from harness.mesh.gradients import step_mixed_groups_singly
from harness.mesh.plan import DEGREE_KEY, TENSOR, MeshPlan
from harness.training.checks.loop import Loop
from harness.training.checks.own import build_meshes
from harness.training.checks.subject import Checkpoint, Meshes, Workload

_DTYPE_KEYS = "param_dtype", "reduce_dtype"
_DTYPES = {
    torch.float32: ("float32", "fp32"),
    torch.float16: ("float16", "half", "fp16", "amp", "amp_fp16"),
    torch.bfloat16: ("bfloat16", "bfloat", "bf16", "amp_bf16"),
}


def mixed_dtypes(settings: Settings) -> dict[str, torch.dtype]:
    """The dtypes that `mixed_precision` spells out, or that its named mode makes of the run's precision."""
    asked, low = settings.fsdp.get("mixed_precision", "DEFAULT"), settings.precision
    if not isinstance(asked, Mapping):
        modes = {"PURE": (low, low), "DEFAULT": (low, "fp32")} if low != "fp32" else {}
        asked = dict(zip(_DTYPE_KEYS, modes.get(str(asked).upper(), ()), strict=False))
    return {key: dtype for key in _DTYPE_KEYS if (dtype := dtype_named(asked.get(key)))}


def dtype_named(name: object) -> torch.dtype | None:
    return next(
        (dtype for dtype, names in _DTYPES.items() if str(name).removeprefix("torch.") in names), None
    )


@dataclass(frozen=True)
class Reference:
    """Takes a model that follows Composer's conventions, as `toy` does."""

    settings: Settings
    preload: tuple[str, ...] = ()

    def notes(self) -> list[str]:
        return ["The reference is plain torch. It shows that the layout is sound, not what Composer does."]

    def missing(self) -> None: ...

    def fix(self) -> None: ...

    def training_limit(self, world_size: int) -> Limit | None:
        if self.settings.fsdp_version == 2:
            return None
        if self.settings.tp and self.settings.tp.get(DEGREE_KEY[TENSOR], 1) != 1:
            return Limit(
                "The reference has no TP under FSDP1.", "Use --subject composer, or --fsdp-version 2."
            )
        return None if device().type == "cuda" else Limit("FSDP1 needs CUDA.", TRY_FSDP1.format(world_size))

    def meshes(self, plan: MeshPlan) -> Meshes:
        return build_meshes(plan)

    def start(self, plan: MeshPlan, workload: Workload, model: Any, checkpoint: Checkpoint | None) -> Loop:
        fsdp = self.settings.fsdp
        meshes = self.meshes(plan)
        _start_from_rank0(model)
        shard(model, meshes, self.settings)
        if self.settings.precision != "fp32":
            autocast = torch.autocast(device().type, dtype_named(self.settings.precision))
            workload = replace(workload, loss=autocast(workload.loss))
        for mesh in compat.resharding_meshes(model):
            warm_up(mesh)
        optimizer = workload.optimizer(model)
        optimizer.register_step_pre_hook(step_mixed_groups_singly)
        kind = fsdp.get("state_dict_type") or "sharded"
        if kind not in ("full", "sharded"):
            raise ValueError(f"state_dict_type must be full or sharded, not {kind!r}.")
        if kind == "sharded":
            save = functools.partial(reference_files.save_sharded, wait=not self.settings.async_save)
            loop = Loop(model, optimizer, workload, save)
            if checkpoint:
                reference_files.load_sharded(loop, checkpoint.folder)
        else:
            loop = Loop(model, optimizer, workload, reference_files.save_full)
            if checkpoint:
                reference_files.load_full(loop, checkpoint.folder, bool(fsdp.get("load_monolith_rank0_only")))
        return loop


def shard(model: Any, meshes: Meshes, settings: Settings) -> None:
    fsdp = settings.fsdp
    if TENSOR in (meshes.whole.mesh_dim_names or ()):
        parallelize_module(model, meshes.whole[TENSOR], model.layer_plan())
    units = [module for module in model.modules() if model.net.fsdp_wrap_fn(module)]
    dtypes = mixed_dtypes(settings)
    if settings.fsdp_version == 1:  # first, as torch cannot name what is in a unit inside another wrapper
        reference_fsdp1.shard(model, meshes.fsdp, fsdp, dtypes)
    for key, offload in ("activation_checkpointing", False), ("activation_cpu_offload", True):
        if fsdp.get(key):
            checkpoint_activations(model, model.net.activation_checkpointing_fn, offload)
    for unit in [*units, model] if settings.fsdp_version == 2 else ():
        fully_shard(
            unit,
            mesh=meshes.fsdp,
            reshard_after_forward=fsdp.get("reshard_after_forward", True),
            mp_policy=MixedPrecisionPolicy(dtypes.get("param_dtype"), dtypes.get("reduce_dtype")),
        )


@torch.no_grad()
def _start_from_rank0(model: Any) -> None:
    if next(model.parameters()).is_meta:
        model.to_empty(device=device())
        model.net.embed.weight = model.net.head.weight  # to_empty unties them
        model.net.apply(model.net.param_init_fn)
    for tensor in [*model.parameters(), *model.buffers()]:
        torch.distributed.broadcast(tensor.detach(), src=0)
    torch.get_device_module(device()).synchronize()  # TP is about to connect its group for a scatter
