"""A plain training loop, which the reference and users' own code share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from harness.clipping import clip_grad_norm
from harness.plan import REPLICATE, SHARD, MeshPlan
from harness.subjects.protocol import Observer, Workload

Clip = Callable[[Any, float], Any]


def data_parallel_size(plan: MeshPlan) -> int:
    return (plan.degree(REPLICATE) or 1) * (plan.degree(SHARD) or 1)


def part_of(batch: Any, index: int, parts: int) -> Any:
    """One of `parts` equal slices of a batch."""
    return tree_map_only(torch.Tensor, lambda rows: rows.chunk(parts)[index] if rows.ndim else rows, batch)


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
            self.steps_done += 1
            observer.after_update()

    def save(self, folder: Path) -> Any:
        return self.saver(self, folder)
