"""What a config says beside its mesh that decides whether the job starts, and how it computes."""

from typing import Any

from harness._util.wording import brief
from harness.composer.config.document import ABSENT, Document
from harness.composer.config.model import TrainerSettings
from harness.composer.config.wording import KeyPath, dotted
from harness.mesh.plan import PlanError

_KEYS = {
    "precision": ("precision",),
    "init_device": ("model", "init_device"),
    "global_batch": ("global_train_batch_size",),
    "microbatch": ("device_train_microbatch_size",),
}


def read_trainer(document: Document, block: KeyPath) -> TrainerSettings:
    """A key that cannot be resolved does not spoil the plan, which does not depend on it."""
    root = block[:-2] if block[-2:-1] == ("parallelism_config",) else block[:-1]
    found: dict[str, Any] = {}
    unread = []
    for name, key in _KEYS.items():
        try:
            if (value := document.get((*root, *key))) is not ABSENT:
                found[name] = value
        except PlanError:
            unread.append(dotted((*root, *key)))
    return TrainerSettings(**found, unread=tuple(unread))


def batch_problem(settings: TrainerSettings, world_size: int) -> str | None:
    """Why llm-foundry would refuse to start. It splits the batch over every rank, under TP too."""
    whole, micro = settings.global_batch, settings.microbatch
    if not _is_positive(whole):
        return f"global_train_batch_size is {brief(whole)}, which is not a number above 0."
    if whole % world_size:
        lower = int(whole // world_size * world_size)
        nearest = " or ".join(str(size) for size in (lower, lower + world_size) if size)
        return f"global_train_batch_size {whole} does not divide among {world_size} ranks. {nearest} would."
    if micro != "auto" and not _is_positive(micro):
        return f"device_train_microbatch_size is {brief(micro)}, which is neither auto nor a number above 0."
    return None


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < float("inf")
