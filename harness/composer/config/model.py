"""What is read from a config."""

from dataclasses import dataclass
from typing import Any

from harness.mesh.plan import MeshPlan


@dataclass(frozen=True)
class TrainerSettings:
    """In llm-foundry's words, as they are written."""

    precision: Any = None
    init_device: Any = None
    global_batch: Any = None
    microbatch: Any = "auto"
    unread: tuple[str, ...] = ()  # keys whose interpolations could not be resolved


@dataclass(frozen=True)
class Config:
    """All that a config file says about its mesh."""

    plan: MeshPlan
    fsdp: dict[str, Any]
    """The FSDP block, resolved, with its degrees and `device_mesh` as integers."""
    tp: dict[str, Any] | None
    """The TP block likewise, even if its degree is 1. It may hold llm-foundry's `strategy`."""
    block: str
    """Where the FSDP block is, such as `parallelism_config.fsdp`."""
    tp_block: str | None
    from_grid: bool
    """Whether `device_mesh` lists ranks, rather than being absent or the older shape."""
    world_size_reason: str
    fsdp_version: int
    fsdp_version_reason: str
    warnings: tuple[str, ...] = ()
    trainer: TrainerSettings = TrainerSettings()
