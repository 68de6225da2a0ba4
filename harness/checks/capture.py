"""Notes what a rank holds at each step of a run, whoever drives it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

from harness.checks.pieces import Key, Pieces, piece_of
from harness.checks.structure import fsdp1_units, plain_name
from harness.subjects.protocol import Run

OPTIMIZER_STATE = "optimizer state "
_KERNEL_CHOICES = {"params", "param_names", "foreach", "fused"}


@dataclass
class State:
    tensors: Pieces
    settings: list[dict[str, Any]]
    """Of each optimizer group."""
    steps_done: int


@dataclass
class CapturedStep:
    loss: float
    gradients: Pieces
    norm: float | None = None
    clipped: Pieces = field(default_factory=dict)
    after: State = field(default_factory=lambda: State({}, [], 0))


@dataclass
class Captured:
    """One rank's notes."""

    built: Pieces
    """The model before the subject saw it, less whatever was on meta."""
    start: State
    steps: list[CapturedStep] = field(default_factory=list)


def model_tensors(model: torch.nn.Module) -> dict[Key, torch.Tensor]:
    weights = {Key("weight", plain_name(name)): value for name, value in model.named_parameters()}
    return weights | {Key("buffer", plain_name(name)): value for name, value in model.named_buffers()}


def gradients_of(model: torch.nn.Module, kind: str) -> dict[Key, torch.Tensor]:
    named = model.named_parameters()
    return {Key(kind, plain_name(name)): value.grad for name, value in named if value.grad is not None}


def optimizer_tensors(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[Key, torch.Tensor]:
    states = {name: optimizer.state.get(value, {}) for name, value in model.named_parameters()}
    return _by_key(states)


def _by_key(states: dict[str, dict[str, Any]]) -> dict[Key, torch.Tensor]:
    return {
        Key(OPTIMIZER_STATE + entry, plain_name(name)): torch.as_tensor(value)
        for name, state in states.items()
        for entry, value in state.items()
        if isinstance(value, torch.Tensor | int | float)
    }


def pieces_of(tensors: dict[Key, torch.Tensor]) -> Pieces:
    return {key: piece_of(tensor) for key, tensor in tensors.items() if not tensor.is_meta}


class Capture:
    """The observer of a run. `model` is the part of the run's model whose names count."""

    def __init__(self, run: Run, model: torch.nn.Module, built: Pieces, clips: bool) -> None:
        self.run, self._model, self._clips = run, model, clips
        self.captured = Captured(built, self.state())

    def state(self) -> State:
        optimizer = self.run.optimizer
        with self._visible():
            tensors = pieces_of(model_tensors(self._model))
        if fsdp1_units(self.run.model):
            options = StateDictOptions(full_state_dict=True)
            # Asked for a state that is still empty, torch would take a step to make one.
            whole: Any = optimizer.state and get_optimizer_state_dict(
                self.run.model, optimizer, options=options
            )
            tensors |= pieces_of(_by_key(whole.get("state", {})))
        else:
            tensors |= pieces_of(optimizer_tensors(self._model, optimizer))
        settings = [
            {name: _plain(value) for name, value in group.items() if name not in _KERNEL_CHOICES}
            for group in optimizer.param_groups
        ]
        return State(tensors, settings, self.run.steps_done)

    def after_backward(self, loss: float) -> None:
        self.captured.steps.append(CapturedStep(loss, self._gradients("gradient")))

    def before_update(self, norm: float | None) -> None:
        self.captured.steps[-1].norm = norm
        if self._clips:
            self.captured.steps[-1].clipped = self._gradients("clipped gradient")

    def after_update(self) -> None:
        self.captured.steps[-1].after = self.state()

    def _gradients(self, kind: str) -> Pieces:
        with self._visible(with_grads=True):
            return pieces_of(gradients_of(self._model, kind))

    def _visible(self, with_grads: bool = False) -> AbstractContextManager[Any]:
        """FSDP1's parameters are slices of a flat one, so each rank notes its replica's whole tensors."""
        if not fsdp1_units(self.run.model):
            return nullcontext()
        return FullyShardedDataParallel.summon_full_params(
            self.run.model, writeback=False, with_grads=with_grads
        )


def _plain(setting: Any) -> Any:
    if isinstance(setting, torch.Tensor):
        return setting.tolist()
    return [_plain(item) for item in setting] if isinstance(setting, list | tuple) else setting
