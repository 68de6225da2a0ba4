"""The rank's side of a check: build the model, hand it to the subject, and note what happens."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils._pytree import tree_map_only

from harness.checks import structure
from harness.checks.pieces import Key, Pieces, piece_of
from harness.checks.structure import fsdp1_units, plain_name
from harness.mesh import device
from harness.plan import REPLICATE, SHARD, MeshPlan
from harness.subjects import Checkpoint, Subject, Workload
from harness.subjects.loop import data_parallel_size, part_of

OPTIMIZER_STATE = "optimizer state "
_KERNEL_CHOICES = {"params", "param_names", "foreach", "fused"}


@dataclass
class State:
    tensors: Pieces
    settings: list[dict[str, Any]]
    """Of each optimizer group."""
    steps_done: int


@dataclass
class Step:
    loss: float
    gradients: Pieces
    norm: float | None = None
    clipped: Pieces = field(default_factory=dict)
    after: State = field(default_factory=lambda: State({}, [], 0))


@dataclass
class Record:
    """One rank's notes."""

    built: Pieces
    """The model before the subject saw it, less whatever was on meta."""
    start: State
    steps: list[Step] = field(default_factory=list)


def on_device(batch: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device()), batch)


def build(workload: Workload) -> torch.nn.Module:
    if device().type == "cuda":  # bits are compared
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    torch.manual_seed(dist.get_rank() if workload.seed is None else workload.seed)
    model = workload.model()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a function that returns a Module, but it gave {type(model).__name__}")
    on_meta = any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))
    return model if on_meta else model.to(device())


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


def _pieces(tensors: dict[Key, torch.Tensor]) -> Pieces:
    return {key: piece_of(tensor) for key, tensor in tensors.items() if not tensor.is_meta}


class Recorder:
    """Starts a run, and observes it."""

    def __init__(
        self, subject: Subject, plan: MeshPlan, workload: Workload, checkpoint: Checkpoint | None = None
    ) -> None:
        model = build(workload)
        if checkpoint:
            _scramble(model)
        built, ties = _pieces(model_tensors(model)), structure.ties_of(model)
        self.run = subject.start(plan, workload, model, checkpoint)
        # A wrapper such as DDP adds a prefix to the names.
        self._model = model if any(module is model for module in self.run.model.modules()) else self.run.model
        self._clips = workload.max_grad_norm is not None
        position = dict(zip(plan.names, plan.coordinate(dist.get_rank()), strict=True))
        index = position.get(REPLICATE, 0) * (plan.degree(SHARD) or 1) + position[SHARD]
        self._batches = [
            on_device(part_of(batch, index, data_parallel_size(plan))) for batch in workload.batches
        ]
        sharded = self.run.model if fsdp1_units(self.run.model) else self._model
        _fail_together(
            chain(
                structure.placement_problems(sharded, plan, workload.unsharded),
                structure.tie_problems(ties, self._model),
                structure.optimizer_problems(self.run.model, self.run.optimizer),
            )
        )
        self.record = Record(built, self.state())

    def train(self, until: int | None = None) -> Record:
        self.run.train(self._batches, len(self._batches) if until is None else until, self)
        return self.record

    def state(self) -> State:
        optimizer = self.run.optimizer
        with self._visible():
            tensors = _pieces(model_tensors(self._model))
        if fsdp1_units(self.run.model):
            options = StateDictOptions(full_state_dict=True)
            # Asked for a state that is still empty, torch would take a step to make one.
            whole: Any = optimizer.state and get_optimizer_state_dict(
                self.run.model, optimizer, options=options
            )
            tensors |= _pieces(_by_key(whole.get("state", {})))
        else:
            tensors |= _pieces(optimizer_tensors(self._model, optimizer))
        settings = [
            {name: _plain(value) for name, value in group.items() if name not in _KERNEL_CHOICES}
            for group in optimizer.param_groups
        ]
        return State(tensors, settings, self.run.steps_done)

    def after_backward(self, loss: float) -> None:
        self.record.steps.append(Step(loss, self._gradients("gradient")))

    def before_update(self, norm: float | None) -> None:
        self.record.steps[-1].norm = norm
        if self._clips:
            self.record.steps[-1].clipped = self._gradients("clipped gradient")

    def after_update(self) -> None:
        self.record.steps[-1].after = self.state()

    def _gradients(self, kind: str) -> Pieces:
        with self._visible(with_grads=True):
            return _pieces(gradients_of(self._model, kind))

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


@torch.no_grad()
def _scramble(model: torch.nn.Module) -> None:
    """Move whatever a checkpoint should hold, so that a load that skips something cannot be right by luck."""
    generator = torch.Generator().manual_seed(1)
    saved = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    for tensor in saved.values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not tensor.is_meta:
            tensor.data = tensor + torch.rand(tensor.shape, generator=generator).add(1).div(4).to(tensor)


def _fail_together(problems: Iterable[str]) -> None:
    found: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(found, next(iter(problems), None))
    if any(found):
        raise AssertionError(next(filter(None, found)))
