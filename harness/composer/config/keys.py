"""Which keys Composer knows, and what a stranger among them means."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from harness.composer.config.wording import KeyPath, dotted
from harness.mesh.plan import DEGREE_KEY, REPLICATE, SHARD, TENSOR, PlanError

MESH_KEYS = frozenset({"device_mesh", DEGREE_KEY[REPLICATE], DEGREE_KEY[SHARD]})
FSDP2_KEYS = frozenset(
    {
        "activation_checkpointing",
        "activation_cpu_offload",
        "device_mesh",
        "load_monolith_rank0_only",
        "mixed_precision",
        "reshard_after_forward",
        "state_dict_type",
        "verbose",
    }
)
FSDP1_KEYS = (FSDP2_KEYS - {"reshard_after_forward"}) | {
    *MESH_KEYS,
    "activation_checkpointing_reentrant",
    "auto_wrap",
    "backward_prefetch",
    "backward_prefetch_limit",
    "cpu_offload",
    "forward_prefetch",
    "forward_prefetch_limit",
    "ignored_modules",
    "keep_low_precision_grads",
    "limit_all_gathers",
    "load_planner",
    "process_group",
    "save_planner",
    "sharded_ckpt_prefix_dir",
    "sharding_strategy",
    "sync_module_states",
    "te_checkpoint_wrapper",
    "te_shard_fp8_weight",
    "use_orig_params",
}
# Real keys of other Composer revisions, and one of llm-foundry's models. They are not misspellings.
_OTHER_KEYS = {
    "activation_checkpointing_target",
    "flatten_parameters",
    "ignored_params",
    "min_params",
    "mp_policy",
    "offload_policy",
}
FSDP_KEYS = FSDP1_KEYS | FSDP2_KEYS | _OTHER_KEYS
TP_KEYS = frozenset(
    {DEGREE_KEY[TENSOR], "device_mesh", "layer_plan", "strategy"}
)  # the last is llm-foundry's
PARALLELISM_KEYS = frozenset({"fsdp", "fsdp2", "tp"})
BLOCK_NAMES = PARALLELISM_KEYS | {"parallelism_config", "fsdp_config", "tp_config"}

_ACCELERATE = "Accelerate or Transformers"
_FOREIGN_KEYS = {
    **dict.fromkeys(("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size"), _ACCELERATE),
    **dict.fromkeys(("min_num_params", "transformer_layer_cls_to_wrap", "auto_wrap_policy"), _ACCELERATE),
    **dict.fromkeys(("cpu_ram_efficient_loading", "offload_params", "xla", "xla_fsdp_v2"), _ACCELERATE),
    **dict.fromkeys(("param_offload", "optimizer_offload", "wrap_policy", "fsdp_size"), "verl"),
}
# Short forms are too far from the real keys for a spelling match, but these fragments give them away.
_FRAGMENTS = {
    "replica": DEGREE_KEY[REPLICATE],
    "shard_deg": DEGREE_KEY[SHARD],
    "shard_size": DEGREE_KEY[SHARD],
    "dp_shard": DEGREE_KEY[SHARD],
    "mesh": "device_mesh",
    "tensor_parallel": DEGREE_KEY[TENSOR],
    "tp_": DEGREE_KEY[TENSOR],
    "degree": DEGREE_KEY[TENSOR],
}
_MAX_KEYS = 200  # matching spellings is slow, and no real block comes near this


def check_keys(block: Mapping[Any, Any], path: KeyPath, known: Collection[str]) -> list[str]:
    """Refuse the keys that were surely meant to do something. Return the other unknown ones."""
    if len(block) > _MAX_KEYS:
        raise PlanError(f"{dotted(path)} has {len(block)} keys, past the limit of {_MAX_KEYS}.")
    unknown = [str(key) for key in block if key not in known]
    for key in unknown:
        if key in _FOREIGN_KEYS or (
            key.startswith(("fsdp_", "parallelism_config_")) and key not in BLOCK_NAMES
        ):
            raise foreign_file((*path, key), _FOREIGN_KEYS.get(key, _ACCELERATE))
    for key in unknown:
        where = dotted((*path, key))
        if key in FSDP_KEYS | TP_KEYS - {"strategy"}:
            home = "FSDP" if key in FSDP_KEYS else "TP"
            raise PlanError(f"{where} is in the wrong place. It belongs inside the {home} block.")
        if meant := nearest(key, known):
            raise PlanError(f"{where} is not a key that Composer knows. Did you mean {meant}?")
        if key in BLOCK_NAMES:
            raise PlanError(f"{where} is a block inside another. Check its indentation.")
        if meant := nearest(key, MESH_KEYS | {DEGREE_KEY[TENSOR]}):
            home = "FSDP" if meant in MESH_KEYS else "TP"
            raise PlanError(
                f"{where} is not a key that Composer knows. Did you mean {meant}, in the {home} block?"
            )
    return [dotted((*path, key)) for key in unknown]


def nearest(key: str, known: Collection[str], cutoff: float = 0.8) -> str | None:
    """The known key that this one most likely stands for."""
    plain = key[:80].strip().lower().replace("-", "_").replace(" ", "_")
    if known is PARALLELISM_KEYS:  # too short to match by spelling alone
        plain = {"tensor_parallel": "tp", "tensor": "tp"}.get(plain, plain.removesuffix("_config"))
        cutoff = 0.7
    spelt = difflib.get_close_matches(plain, sorted(known), n=1, cutoff=cutoff)
    hinted = [meant for fragment, meant in _FRAGMENTS.items() if fragment in plain and meant in known]
    return next(iter(spelt + hinted), None)


def foreign_file(evidence: KeyPath, tool: str = _ACCELERATE) -> PlanError:
    return PlanError(
        f"{dotted(evidence)} is a setting of {tool}, not of Composer. That tool uses the same block names "
        "with other meanings, and only Composer and llm-foundry configs can be read."
    )
