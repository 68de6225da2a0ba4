"""Fits a config to this machine, and notes every way in which it then differs from the real job."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from harness._util.wording import listed
from harness.composer.config.model import Config
from harness.composer.subjects.protocol import Settings
from harness.mesh.plan import DEGREE_KEY, REPLICATE, SHARD, TENSOR, MeshPlan

_ON_META = "meta", "mixed"
# These name parts of the user's program, or ranks of the real world.
_NOT_PORTABLE = ("ignored_modules", "load_planner", "process_group", "save_planner")


@dataclass(frozen=True)
class ScaledJob:
    plan: MeshPlan
    settings: Settings
    notes: tuple[str, ...]
    init_device: str = "cpu"


def wants_gpus(config: Config) -> bool:
    trainer = config.trainer
    on_gpus_only = _precision(config) != "fp32" or trainer.init_device in _ON_META
    return config.fsdp_version == 1 or on_gpus_only or bool(config.fsdp.get("activation_cpu_offload"))


def _precision(config: Config) -> str:
    """llm-foundry's default, if the file is one of its. Composer's own depends on the device."""
    unsaid = "fp32" if config.trainer.global_batch is None else "amp_bf16"
    return str(config.trainer.precision or unsaid).lower()


def fit(config: Config, comfortable: int, most: int, has_gpus: bool = False) -> ScaledJob:
    """Scale a world of over `comfortable` ranks down. Unequal axes may take more, up to `most`."""
    plan, fsdp = shrink(config.plan, comfortable, most), dict(config.fsdp)
    tp = None if config.tp is None else {DEGREE_KEY[TENSOR]: config.tp.get(DEGREE_KEY[TENSOR], 1)}
    notes = ["A toy transformer, random tokens and AdamW stand in for your model, data and optimizer."]
    if plan != config.plan:
        notes.append(f"The world is scaled from {config.plan.world_size} ranks to {plan.world_size}: {plan}.")
        notes += _scale_fsdp(fsdp, config, plan)
        tp = tp and _with_degrees(tp, plan)
    if TENSOR in plan.names:
        notes.append("The toy's own layer plan stands in for yours under TP.")
    if dropped := [key for key in _NOT_PORTABLE if fsdp.pop(key, None) is not None]:
        notes.append(f"Not tried: {listed(dropped)}.")
    precision, init_device = _precision(config), config.trainer.init_device
    if not has_gpus and precision != "fp32":
        notes.append(f"Not tried: the precision {precision}, which needs GPUs.")
        precision = "fp32"
    elif precision == "amp_fp8":
        notes.append("Not tried: amp_fp8, which needs Transformer Engine. It is replaced by amp_bf16.")
        precision = "amp_bf16"
    if init_device in _ON_META and not has_gpus:
        notes.append(f"Not tried: init_device: {init_device}, which needs GPUs.")
    init_device = init_device if init_device in _ON_META and has_gpus else "cpu"
    if init_device == "mixed":  # as llm-foundry does
        fsdp = {"load_monolith_rank0_only": True} | fsdp | {"sync_module_states": True}
    if config.trainer.unread:
        notes.append(f"Not tried, for want of a value: {listed(config.trainer.unread)}.")
    if precision == "fp32" and not isinstance(fsdp.get("mixed_precision"), dict):
        notes.append("The Trainer's precision is fp32, so every named mixed_precision mode is fp32 too.")
    block = "fsdp2" if config.block.split(".")[-1] == "fsdp2" else "fsdp"
    settings = Settings(fsdp, tp, block, config.fsdp_version, as_written=True, precision=precision)
    return ScaledJob(plan, settings, tuple(notes), init_device)


def shrink(plan: MeshPlan, comfortable: int, most: int) -> MeshPlan:
    """The same axes, small. Sizes differ from each other where they can, so that swapped axes show."""
    real = sorted((axis for axis, size in enumerate(plan.shape) if size > 1), key=plan.shape.__getitem__)
    sizes = [min(4, max(2, comfortable))] if len(real) == 1 else list(range(2, 2 + len(real)))
    if math.prod(sizes) > most:
        sizes = [2] * len(real)
    if plan.world_size <= max(comfortable, math.prod(sizes)):
        return plan
    shape = tuple(sizes[real.index(axis)] if axis in real else 1 for axis in range(len(plan.shape)))
    small = MeshPlan(plan.names, shape)
    return replace(small, order=_strided(shape)) if plan.order and len(real) > 1 else small


def _strided(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Ranks that count up along the first axis, not the last."""
    steps = [math.prod(shape[:axis]) for axis in range(len(shape))]
    places = product(*map(range, shape))
    return tuple(sum(index * step for index, step in zip(place, steps, strict=True)) for place in places)


def _scale_fsdp(fsdp: dict[str, Any], config: Config, plan: MeshPlan) -> list[str]:
    """Keep the way in which the mesh is written, because Composer honours some ways and not others."""
    notes = []
    fsdp |= _with_degrees(fsdp, plan)
    if config.from_grid:
        fsdp["device_mesh"] = plan.ranks
        if config.plan.order:
            notes.append(f"The grid's order is replaced by {plan.ranks}.")
    elif shape := fsdp.get("device_mesh"):
        fsdp["device_mesh"] = [plan.degree(axis) for axis in (REPLICATE, SHARD)[-len(shape) :]]
    if type(reshard := fsdp.get("reshard_after_forward")) is int:
        fsdp["reshard_after_forward"] = True
        notes.append(
            f"Not tried: reshard_after_forward: {reshard}, a number of ranks. It is replaced by true."
        )
    return notes


def _with_degrees(block: dict[str, Any], plan: MeshPlan) -> dict[str, Any]:
    given = {axis: key for axis, key in DEGREE_KEY.items() if block.get(key) not in (None, -1, 1)}
    return block | {key: plan.degree(axis) for axis, key in given.items()}
