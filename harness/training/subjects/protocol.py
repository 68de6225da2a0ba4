"""What a subject is given, and what it must offer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    from harness.mesh.plan import MeshPlan

TRY_FSDP1 = (
    "Use --backend emulated, which needs a C++ compiler, or a machine with {} GPUs. "
    "Or try the same layout under FSDP2 with --fsdp-version 2."
)


@dataclass(frozen=True)
class Workload:
    """What to train, in terms that one process can follow too."""

    model: Callable[[], torch.nn.Module]
    batches: Sequence[Any]
    """One whole batch for each step. Its tensors are split among the ranks along their first axis."""
    loss: Callable[[Any, Any], torch.Tensor]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    seed: int | None = 0
    """Every rank's seed for building the model. With None, each rank has its own."""
    microbatches: int = 1
    max_grad_norm: float | None = None
    precision: torch.dtype | None = None
    """The dtype that the mesh computes in, if it is coarser than the weights'."""
    unsharded: Collection[str] = ()
    """Patterns for the names of parameters that may stay whole on every rank."""
    scheduler: Callable[[torch.optim.Optimizer], Any] | None = None
    """What it makes is stepped after each update."""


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


class Checkpoint(NamedTuple):
    folder: Path
    step: int


class Meshes(NamedTuple):
    whole: DeviceMesh
    fsdp: DeviceMesh


class Observer(Protocol):
    """Told of each step as it goes by."""

    def after_backward(self, loss: float) -> None:
        """The gradients are reduced, but not clipped. `loss` is this rank's mean."""

    def before_update(self, norm: float | None) -> None:
        """The gradients are final. `norm` is what clipping measured, if the subject tells."""

    def after_update(self) -> None: ...


class Run(Protocol):
    """One rank's side of a training run."""

    @property
    def model(self) -> torch.nn.Module: ...

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def scheduler(self) -> Any: ...

    @property
    def steps_done(self) -> int: ...

    def train(self, batches: Sequence[Any], until: int, observer: Observer) -> None:
        """Go on to step `until`. `batches` are this rank's, from the first step of the run."""

    def save(self, folder: Path) -> Any:
        """Save into an empty folder. An async save returns a future."""


class Subject(Protocol):
    @property
    def preload(self) -> Sequence[str]:
        """Modules for the fork server."""

    def meshes(self, plan: MeshPlan) -> Meshes:
        """The meshes that it builds when it is asked for this plan."""

    def start(
        self, plan: MeshPlan, workload: Workload, model: torch.nn.Module, checkpoint: Checkpoint | None
    ) -> Run:
        """Shard a new model, and load the checkpoint if there is one."""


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
