"""What a subject is told of a config, and what it says of its limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from harness.training.checks.subject import Subject

TRY_FSDP1 = (
    "Use --backend emulated, which needs a C++ compiler, or a machine with {} GPUs. "
    "Or try the same layout under FSDP2 with --fsdp-version 2."
)


@dataclass(frozen=True)
class Settings:
    """How to shard and save, in the words of a Composer config."""

    fsdp: Mapping[str, Any] = field(default_factory=dict)
    """The FSDP block."""
    tp: Mapping[str, Any] | None = None
    """The TP block without its layer plan."""
    block: str = "fsdp"
    fsdp_version: int = 2
    as_written: bool = False
    """Whether the blocks describe the mesh themselves. If not, the plan's degrees or grid are added."""
    async_save: bool = False
    """Only the reference has it."""
    precision: str = "fp32"
    """Or amp_bf16 or amp_fp16, which need GPUs."""


class Limit(NamedTuple):
    """Why something cannot be tried here."""

    why: str
    further: str = ""


class NamedSubject(Subject, Protocol):
    """One that can be given a config. It is made from `Settings`."""

    def notes(self) -> Sequence[str]:
        """What a verdict on it does not show, or assumes."""

    def missing(self) -> Limit | None:
        """Before any rank starts: why it cannot run at all."""

    def training_limit(self, world_size: int) -> Limit | None:
        """On a rank: why it can go no further than the mesh. It raises if it cannot go that far."""

    def fix(self) -> tuple[str, str] | None:
        """Another subject that may pass where this one fails, and what the user must do to get it."""
