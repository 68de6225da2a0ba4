"""The installed Composer as a subject, with or without the patch, driven through its Trainer."""

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import harness.composer
from harness._torch.training_wrappers import start_scale_at_one
from harness.composer.config.wording import PATCH_FIX
from harness.composer.fixes.edits import HOW_TO_INSTALL
from harness.composer.subjects import composer_is_installed
from harness.composer.subjects.protocol import TRY_FSDP1, Limit, Settings
from harness.mesh.build import device
from harness.mesh.plan import DEGREE_KEY, REPLICATE, SHARD, TENSOR, MeshPlan
from harness.training.checks.loop import data_parallel_size
from harness.training.checks.subject import Checkpoint, Meshes, Observer, Workload

_FILE = "checkpoint.pt"


@dataclass(frozen=True)
class Composer:
    """Takes a model whose `forward(batch)` gives the loss, as that of `toy` does."""

    settings: Settings
    patched: bool = False
    without: tuple[str, ...] = ()
    preload: tuple[str, ...] = ("composer",)

    def notes(self) -> list[str]:
        needs_variable = self.settings.fsdp_version == 2 and self.settings.block == "fsdp"
        return ["FSDP_VERSION=2 was set for Composer. Your job needs it too."] if needs_variable else []

    def missing(self) -> Limit | None:
        further = f"{HOW_TO_INSTALL} Or pass --subject reference."
        return None if composer_is_installed() else Limit("Composer is not installed.", further)

    def training_limit(self, world_size: int) -> Limit | None:
        from composer import Trainer

        if "parallelism_config" not in inspect.signature(Trainer).parameters:
            raise ImportError("this Composer has no parallelism_config")
        version, source = self.settings.fsdp_version, inspect.getsource(sys.modules[Trainer.__module__])
        if version == 2 and "FSDP_VERSION" not in source:
            raise ImportError("this Composer cannot read a config as FSDP2")
        self.prepare()
        if version == 1 and device().type != "cuda":
            return Limit("Composer's FSDP1 needs CUDA.", TRY_FSDP1.format(world_size))
        return None

    def fix(self) -> tuple[str, str] | None:
        fix = "composer-patched", PATCH_FIX
        return fix if self.settings.fsdp_version == 2 and not self.patched else None

    def meshes(self, plan: MeshPlan) -> Meshes:
        """Stops the Trainer once it has its meshes, because FSDP1 can go no further on a CPU."""
        from composer import Callback

        class Built(Exception):
            pass

        class Stop(Callback):  # type: ignore[misc]
            def init(self, state: Any, logger: Any) -> None:
                if state.device_mesh is None:
                    raise AssertionError("Composer built no mesh, so it would not shard the model.")
                raise Built(Meshes(state.device_mesh, state.fsdp_config.device_mesh))

        try:
            self.trainer(plan, torch.nn.Sequential(torch.nn.Linear(1, 1)), callbacks=[Stop()])
        except Built as built:
            meshes: Meshes = built.args[0]
        return meshes

    def start(
        self, plan: MeshPlan, workload: Workload, model: torch.nn.Module, checkpoint: Checkpoint | None
    ) -> "TrainerRun":
        from composer.algorithms import GradientClipping

        relay = _relay(workload.microbatches)
        samples = len(workload.batches[0]) // data_parallel_size(plan)
        trainer = self.trainer(
            plan,
            model,
            optimizers=workload.optimizer(model),
            algorithms=[GradientClipping("norm", workload.max_grad_norm)] if workload.max_grad_norm else [],
            callbacks=[relay],
            device_train_microbatch_size=samples // workload.microbatches,
            load_path=checkpoint and str(_load_path(checkpoint.folder)),
        )
        return TrainerRun(trainer, relay)

    def trainer(self, plan: MeshPlan, model: Any, **arguments: Any) -> Any:
        from composer import Trainer

        self.prepare()
        return Trainer(
            model=as_composer_model(model),
            parallelism_config=self.parallelism_config(plan, model),
            device=composer_device(),
            precision=self.settings.precision,
            progress_bar=False,
            run_name="check",
            seed=0,
            **arguments,
        )

    def prepare(self) -> None:
        os.environ["FSDP_VERSION"] = str(self.settings.fsdp_version)
        warnings.filterwarnings("ignore", module="composer")
        warnings.filterwarnings("ignore", message="TypedStorage is deprecated")  # torch's own use of it
        if self.patched:
            harness.composer.patch(without=self.without)
        else:
            harness.composer.unpatch()

    def parallelism_config(self, plan: MeshPlan, model: Any) -> dict[str, Any]:
        fsdp, tp = dict(self.settings.fsdp), self.settings.tp
        if not self.settings.as_written:
            degrees = {
                DEGREE_KEY[axis]: plan.degree(axis) for axis in (REPLICATE, SHARD) if axis in plan.names
            }
            fsdp |= {"device_mesh": plan.ranks} if plan.order else degrees
            if TENSOR in plan.names:
                tp = {DEGREE_KEY[TENSOR]: plan.degree(TENSOR)}
        blocks = {self.settings.block: fsdp}
        if tp is not None:
            blocks["tp"] = {**tp, "layer_plan": model.layer_plan() if hasattr(model, "layer_plan") else {}}
        return blocks


PatchedComposer = functools.partial(Composer, patched=True)


def composer_device() -> Any:
    from composer.devices import DeviceCPU, DeviceGPU

    return DeviceGPU(device().index, allow_tf32=False) if device().type == "cuda" else DeviceCPU()


def as_composer_model(model: Any) -> Any:
    """The same module with ComposerModel as a base, so that its root and its names stay as they are."""
    from composer import ComposerModel

    if not isinstance(model, ComposerModel):
        members = {"loss": lambda self, outputs, batch: outputs, "logger": None}
        model.__class__ = type(type(model).__name__, (type(model), ComposerModel), members)
    return model


def _load_path(folder: Path) -> Path:
    """A sharded checkpoint is in a folder that Composer names after the step."""
    return next((path for path in folder.iterdir() if path.is_dir()), folder / _FILE)


def _relay(microbatches: int) -> Any:
    from composer import Callback

    class Relay(Callback):  # type: ignore[misc]
        observer: Observer

        def fit_start(self, state: Any, logger: Any) -> None:
            if state.scaler:  # so that the gradients that are seen after backward are the true ones
                start_scale_at_one(state.scaler)

        def before_train_batch(self, state: Any, logger: Any) -> None:
            self.losses: list[float] = []

        def after_backward(self, state: Any, logger: Any) -> None:
            self.losses.append(state.loss.item())
            if len(self.losses) == microbatches:
                self.observer.after_backward(sum(self.losses) / microbatches)

        def after_train_batch(self, state: Any, logger: Any) -> None:
            self.observer.before_update(None)  # clipping has run, and has dropped its norm

        def batch_end(self, state: Any, logger: Any) -> None:
            self.observer.after_update()

    return Relay()


@dataclass
class TrainerRun:
    trainer: Any
    relay: Any
    scheduler: None = None

    @property
    def model(self) -> Any:
        return self.trainer.state.model

    @property
    def optimizer(self) -> Any:
        return self.trainer.state.optimizers[0]

    @property
    def steps_done(self) -> int:
        return int(self.trainer.state.timestamp.batch)

    def train(self, batches: Sequence[Any], until: int, observer: Observer) -> None:
        self.relay.observer = observer
        self.trainer.fit(
            train_dataloader=batches,  # Composer skips those that its timestamp says are done
            duration=f"{until - self.steps_done}ba",
        )

    def save(self, folder: Path) -> None:
        self.trainer.save_checkpoint(str(folder / _FILE))
