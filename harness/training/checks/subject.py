"""What a subject is given, and what it must offer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

    from harness.mesh.plan import MeshPlan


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
