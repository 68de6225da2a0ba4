"""A plain training loop, which the reference and users' own code share."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness._torch.training_wrappers import tree_map
from harness.mesh.gradients import clip_grad_norm
from harness.mesh.plan import REPLICATE, SHARD, MeshPlan
from harness.training.checks.subject import Observer, Workload

Clip = Callable[[Any, float], Any]


def data_parallel_size(plan: MeshPlan) -> int:
    return (plan.degree(REPLICATE) or 1) * (plan.degree(SHARD) or 1)


def map_tensors(change: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """A batch of the same types, such as a tokenizer's BatchEncoding, with each tensor changed."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return change(leaf)
        if isinstance(leaf, Mapping):
            mapping = copy.deepcopy(leaf) if isinstance(leaf, MutableMapping) else {}
            mapping.update(map_tensors(change, dict(leaf)))
            return mapping
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = {
                field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf) if field.init
            }
            return dataclasses.replace(leaf, **map_tensors(change, fields))
        return leaf

    return tree_map(changed, batch)


def part_of(batch: Any, index: int, parts: int) -> Any:
    """One of `parts` equal slices of a batch."""
    return map_tensors(lambda each: each.chunk(parts)[index] if each.ndim else each, batch)


def number(value: Any) -> float:
    """A scalar that may be a DTensor."""
    whole = value.full_tensor() if hasattr(value, "full_tensor") else value
    return float(whole.detach() if isinstance(whole, torch.Tensor) else whole)


def default_clip(model: Any, max_norm: float) -> Any:
    if hasattr(model, "clip_grad_norm_"):  # FSDP1's parameters do not know that they are shards
        return model.clip_grad_norm_(max_norm)
    return clip_grad_norm(model.parameters(), max_norm)


@dataclass
class Loop:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    workload: Workload
    saver: Callable[["Loop", Path], Any]
    clip: Clip = default_clip
    steps_done: int = 0

    def __post_init__(self) -> None:
        self.scheduler = self.workload.scheduler and self.workload.scheduler(self.optimizer)

    def train(self, batches: Sequence[Any], until: int, observer: Observer) -> None:
        parts, max_norm = self.workload.microbatches, self.workload.max_grad_norm
        for batch in batches[self.steps_done : until]:
            self.model.zero_grad()
            mean_loss = 0.0
            for index in range(parts):
                loss = self.workload.loss(self.model, part_of(batch, index, parts))
                (loss / parts).backward()
                mean_loss += number(loss) / parts
            observer.after_backward(mean_loss)
            norm = None if max_norm is None else self.clip(self.model, max_norm)
            observer.before_update(None if norm is None else number(norm))
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
            self.steps_done += 1
            observer.after_update()

    def save(self, folder: Path) -> Any:
        return self.saver(self, folder)
