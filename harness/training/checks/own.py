"""A user's own sharding, clipping, saving and loading code, as a subject."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from harness.mesh.build import build_mesh
from harness.mesh.plan import TENSOR, MeshPlan
from harness.training.checks.loop import Clip, Loop, default_clip
from harness.training.checks.subject import Checkpoint, Meshes, Workload

Parallelize = Callable[[Any, DeviceMesh], Any]
Transfer = Callable[..., Any]


def build_meshes(plan: MeshPlan, warm_up: bool = True) -> Meshes:
    mesh = build_mesh(plan, warm_up)
    return Meshes(mesh, mesh[tuple(name for name in plan.names if name != TENSOR)])


@dataclass(frozen=True)
class OwnCode:
    parallelize: Parallelize
    clip: Clip | None = None
    save: Transfer | None = None
    load: Transfer | None = None
    preload: tuple[str, ...] = ()

    def meshes(self, plan: MeshPlan) -> Meshes:
        return build_meshes(plan)

    def start(
        self, plan: MeshPlan, workload: Workload, model: torch.nn.Module, checkpoint: Checkpoint | None
    ) -> Loop:
        made = self.parallelize(model, self.meshes(plan).whole)
        wrapped, optimizer = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        model = model if wrapped is None else wrapped
        if not isinstance(model, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
            raise TypeError(
                f"parallelize must return None, the model, or (model, optimizer), not {type(made).__name__}"
            )
        optimizer = optimizer or workload.optimizer(model)
        loop = Loop(model, optimizer, workload, self._save, self.clip or default_clip)
        if checkpoint and self.load:
            _transfer(self.load, loop, checkpoint.folder)
            loop.steps_done = checkpoint.step
        return loop

    def _save(self, loop: Loop, folder: Path) -> Any:
        assert self.save is not None
        return _transfer(self.save, loop, folder)


def _transfer(function: Transfer, loop: Loop, folder: Path) -> Any:
    """Call `save` or `load`, with the scheduler too if it has a parameter of that name."""
    arguments = [loop.model, loop.optimizer, folder]
    parameters = inspect.signature(function).parameters if loop.scheduler else {}
    if (wanted := parameters.get("scheduler")) is None:
        return function(*arguments)
    if wanted.kind is wanted.KEYWORD_ONLY or (place := list(parameters).index("scheduler")) > len(arguments):
        return function(*arguments, scheduler=loop.scheduler)
    return function(*arguments[:place], loop.scheduler, *arguments[place:])
