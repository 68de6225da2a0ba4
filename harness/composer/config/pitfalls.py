"""Where Composer 0.32 would do something other than what a config asks."""

import os
from collections.abc import Iterator
from typing import Any

from harness._util.wording import brief, listed
from harness.composer.config.keys import FSDP1_KEYS, FSDP2_KEYS, FSDP_KEYS, MESH_KEYS
from harness.composer.config.model import Config
from harness.composer.config.wording import PATCH_FIX
from harness.mesh.plan import DEGREE_KEY, REPLICATE, SHARD, TENSOR

_HYBRID_FALLBACK = {"HYBRID_SHARD": "FULL_SHARD", "_HYBRID_SHARD_ZERO2": "SHARD_GRAD_OP"}
_STRATEGIES = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", *_HYBRID_FALLBACK]


def composer_warnings(config: Config) -> list[str]:
    by_version = _fsdp2_warnings if config.fsdp_version == 2 else _fsdp1_warnings
    return [*_block_warnings(config), *by_version(config), *_tp_warnings(config), *_value_warnings(config)]


def number_warnings(written: dict[str, Any], where: str) -> list[str]:
    """Degrees whose meaning is plain, but which Composer would trip over."""
    warnings = []
    for axis, key in DEGREE_KEY.items():
        if key in written and not isinstance(written[key], int) and (axis, written[key]) != (REPLICATE, None):
            shown = "null" if written[key] is None else brief(written[key])
            fix = (
                "Leave it out" if written[key] is None else "Write a bare integer, or use oc.decode on oc.env"
            )
            warnings.append(
                f"{where}.{key} is {shown}, which Composer does not convert to an integer. {fix}."
            )
    return warnings


def _block_warnings(config: Config) -> Iterator[str]:
    if config.block.split(".")[-1] == "fsdp2":
        yield (
            f"Composer ignores {config.block} when parallelism_config is a dict, and does not shard the "
            "model. Name the block fsdp and set FSDP_VERSION=2, or pass an FSDP2Config."
        )
    elif config.fsdp_version == 2 and os.environ.get("FSDP_VERSION") != "2":
        otherwise = "refuses device_mesh" if "device_mesh" in config.fsdp else "runs FSDP1"
        yield f"Composer reads {config.block} as FSDP2 only if FSDP_VERSION=2. Otherwise it {otherwise}."


def _fsdp2_warnings(config: Config) -> Iterator[str]:
    plan, tensor = config.plan, _tensor_degree(config)
    if (config.tp or {}).get(DEGREE_KEY[TENSOR]) == -1:
        yield f"Under FSDP2, Composer takes the shard degree as -1, so it refuses a second -1. {PATCH_FIX}"
    elif plan.order or plan.names != ((SHARD,) if tensor == 1 else (SHARD, TENSOR)):
        keys = sorted(key for key in MESH_KEYS if config.fsdp.get(key) is not None)
        built = f"a flat mesh of {plan.world_size}"
        if tensor != 1:
            built = f"shard {plan.world_size // tensor} x tensor {tensor}, with the ranks in order"
        yield f"Under FSDP2, Composer ignores {listed(keys)} and builds {built}. {PATCH_FIX}"
    if _strategy(config) in _HYBRID_FALLBACK and plan.degree(REPLICATE) is None:
        yield f"{_strategy(config)} has no {DEGREE_KEY[REPLICATE]} to go with it, so this is full sharding."
    if ignored := sorted(FSDP_KEYS & config.fsdp.keys() - FSDP2_KEYS - MESH_KEYS):
        yield f"Under FSDP2, Composer ignores {listed(ignored, limit=len(ignored))}."
    if tensor != 1:
        yield (
            "Under FSDP2, TP fails in Composer: its optimizer keeps the parameters from before TP. "
            f"{PATCH_FIX}"
        )


def _fsdp1_warnings(config: Config) -> Iterator[str]:
    fsdp, plan, strategy = config.fsdp, config.plan, _strategy(config)
    if "device_mesh" in fsdp:
        degrees = [f"{DEGREE_KEY[axis]}: {plan.degree(axis)}" for axis in plan.names if axis != TENSOR]
        fix = "This order of ranks needs FSDP2." if plan.order else f"In its place write {listed(degrees)}."
        yield f"Under FSDP1, Composer refuses device_mesh from 0.24.1 on. {fix}"
    if strategy in _HYBRID_FALLBACK and plan.degree(REPLICATE) is None:
        yield (
            f"{strategy} has no {DEGREE_KEY[REPLICATE]} to go with it, so Composer falls back to "
            f"{_HYBRID_FALLBACK[strategy]}: full sharding, with no replicas."
        )
    if strategy == "NO_SHARD":
        yield "With NO_SHARD, every rank keeps the whole model, whatever the shard degree."
    if strategy not in _STRATEGIES:
        yield (
            f"Composer fails on the sharding_strategy {brief(fsdp['sharding_strategy'])}. "
            f"It knows {listed(_STRATEGIES)}."
        )
    if fsdp.get("process_group") is not None:
        yield "With process_group set, Composer does not give this mesh to FSDP. Use the degrees instead."
    if fsdp.get("load_monolith_rank0_only") and not fsdp.get("sync_module_states"):
        yield (
            "Under FSDP1, Composer refuses load_monolith_rank0_only without sync_module_states: true "
            "(which llm-foundry sets for init_device: mixed)."
        )
    if ignored := sorted(FSDP_KEYS & fsdp.keys() - FSDP1_KEYS):
        yield f"Under FSDP1, Composer ignores {listed(ignored)}."
    if fsdp.get("use_orig_params") is False:
        if config.tp is not None:
            yield "Composer refuses use_orig_params: false with a TP block."
        if fsdp.get("activation_cpu_offload"):
            yield "Composer refuses use_orig_params: false with activation_cpu_offload."


def _tp_warnings(config: Config) -> Iterator[str]:
    if config.plan.degree(TENSOR) not in (None, _tensor_degree(config)):
        yield (
            f"The grid has a tensor axis, but Composer uses TP only if a TP block sets "
            f"{DEGREE_KEY[TENSOR]}: {config.plan.degree(TENSOR)}."
        )
    if config.tp and config.tp.get("device_mesh") is not None:
        yield f"Composer overwrites {config.tp_block}.device_mesh, so the plan leaves it out too."
    if _tensor_degree(config) != 1 and config.fsdp.get("load_monolith_rank0_only"):
        yield "Composer refuses load_monolith_rank0_only with TP."


def _value_warnings(config: Config) -> Iterator[str]:
    if (kind := config.fsdp.get("state_dict_type")) not in (None, "full", "sharded"):
        yield f"Composer refuses the state_dict_type {brief(kind)}. It knows full and sharded."
    for key, value in config.fsdp.items():
        looks_false = isinstance(value, str) and value.strip().lower() in ("false", "no", "off")
        if looks_false and key in FSDP_KEYS:
            yield f"{config.block}.{key} is the text {brief(value)}, which Python takes as true. Unquote it."


def _strategy(config: Config) -> str:
    return str(config.fsdp.get("sharding_strategy", "FULL_SHARD")).upper()


def _tensor_degree(config: Config) -> int:
    """The degree that Composer would use, which only a TP block can set."""
    asked = (config.tp or {}).get(DEGREE_KEY[TENSOR])
    return (config.plan.degree(TENSOR) or 1) if asked else 1
