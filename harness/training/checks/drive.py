"""Drives a subject's loop: starts the ranks, builds the model, and hands it over with its batches."""

import os
import random
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from harness.mesh.build import device
from harness.mesh.plan import REPLICATE, SHARD, MeshPlan
from harness.runtime.api import run
from harness.training.checks import structure
from harness.training.checks.capture import Capture, model_shards
from harness.training.checks.captured import Noted
from harness.training.checks.loop import data_parallel_size, map_tensors, part_of
from harness.training.checks.subject import Checkpoint, Subject, Workload
from harness.training.checks.unset import marking_new_memory, unset_problems
from harness.training.rank.parts import unwrapped


def launch(subject: Subject, plan: MeshPlan | None, body: Any, **options: Any) -> list[Any]:
    __tracebackhide__ = True
    preload = (*subject.preload, *(options.pop("preload", None) or ())) or None
    options |= {"audit": False, "record": ""}  # which a command line may ask of every run
    return run(body, world_size=plan.world_size if plan else 1, preload=preload, **options)


def refuse_misfit(plan: MeshPlan, workload: Workload) -> None:
    parts = data_parallel_size(plan) * workload.microbatches
    for index, batch in enumerate(workload.batches):
        counts = _sample_counts(batch)
        if len(counts) != 1:
            raise ValueError(
                f"batches[{index}] must hold tensors that all have the same number of samples, "
                f"but it has {sorted(counts) or 'none'}."
            )
        if (count := counts.pop()) % parts or not count:
            raise ValueError(
                f"batches[{index}] has {count} samples, which is not a positive multiple of {parts} "
                f"({data_parallel_size(plan)} data-parallel ranks x {workload.microbatches} microbatches)."
            )


def _sample_counts(batch: Any) -> set[int]:
    found: list[torch.Tensor] = []
    map_tensors(lambda tensor: found.append(tensor), batch)
    return {len(tensor) for tensor in found if tensor.ndim}


def on_device(batch: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(device()), batch)


def data_index(plan: MeshPlan, rank: int) -> int:
    """Which slice of a batch is this rank's."""
    position = dict(zip(plan.names, plan.coordinate(rank), strict=True))
    return position.get(REPLICATE, 0) * (plan.degree(SHARD) or 1) + position[SHARD]


def build(workload: Workload) -> torch.nn.Module:
    if device().type == "cuda":  # bits are compared
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # it holds even if the model's code turns TF32 on
        torch.use_deterministic_algorithms(True, warn_only=True)
    seed = dist.get_rank() if workload.seed is None else workload.seed
    for start in torch.manual_seed, random.seed, lambda seed: np.random.seed(seed % 2**32):
        start(seed)
    model = workload.model()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a function that returns a Module, but it gave {type(model).__name__}")
    on_meta = any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))
    return model if on_meta else model.to(device())


class DrivenRun:
    """One rank's side of a run, with a capture attached."""

    def __init__(
        self, subject: Subject, plan: MeshPlan, workload: Workload, checkpoint: Checkpoint | None = None
    ) -> None:
        model = build(workload)
        if checkpoint:
            _scramble(model)
        self.built = {key: shard.piece() for key, shard in model_shards(model).items()}
        ties = structure.ties_of(model)
        with marking_new_memory():
            run = self.run = subject.start(plan, workload, model, checkpoint)
        # A wrapper of the user's own adds a prefix to the names.
        wrapped = next(
            (each for each in run.model.modules() if unwrapped(each) is unwrapped(model)), run.model
        )
        index = data_index(plan, dist.get_rank())
        self._batches = [
            on_device(part_of(batch, index, data_parallel_size(plan))) for batch in workload.batches
        ]
        _fail_together(
            chain(
                structure.placement_problems(wrapped, plan, workload.unsharded),
                structure.tie_problems(ties, wrapped),
                structure.optimizer_problems(run.model, run.optimizer),
                unset_problems(wrapped),
            )
        )
        if not checkpoint:
            _move_rng_apart(index)
        self._capture = Capture(run, wrapped, plan, clips=workload.max_grad_norm is not None)
        self.noted = self._capture.noted

    def train(self, until: int | None = None) -> list[Noted]:
        self.run.train(self._batches, len(self._batches) if until is None else until, self._capture)
        return self.noted


def _move_rng_apart(index: int) -> None:
    """Ranks that read different samples soon draw different numbers, so one state cannot serve for all."""
    for _ in range(index):
        for draw in (
            random.random,
            np.random.random,
            lambda: torch.rand(1),
            lambda: torch.rand(1, device=device()),
        ):
            draw()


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
