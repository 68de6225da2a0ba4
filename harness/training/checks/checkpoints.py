"""A checkpoint must bring a run back bit for bit, in new ranks, on its own mesh and on others."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException

from harness._util.errors import add_note
from harness.mesh.plan import MeshPlan
from harness.training.checks.captured import Captured, State, settled
from harness.training.checks.drive import DrivenRun, launch, refuse_misfit
from harness.training.checks.judge import Judge
from harness.training.checks.states import rng_problems, state_problems
from harness.training.checks.subject import Checkpoint, Subject, Workload
from harness.training.checks.training import in_one_process
from harness.training.compare.expected import unequal_replicas
from harness.training.keys import WEIGHT


@dataclass
class Saved:
    """A run that saved on its way, and how to start others like it."""

    subject: Subject
    plan: MeshPlan
    workload: Workload
    options: dict[str, Any]
    checkpoint: Checkpoint
    uninterrupted: list[Captured]

    def state_at(self, step: int) -> list[State]:
        return [record.steps[step - 1].after for record in self.uninterrupted]


@contextmanager
def saved_run(subject: Subject, plan: MeshPlan, workload: Workload, **options: Any) -> Iterator[Saved]:
    """Train, saving before the last step or two, and check that saving changed nothing."""
    __tracebackhide__ = True
    refuse_misfit(plan, workload)
    if len(workload.batches) < 2:
        raise ValueError("A round trip needs at least 2 batches: one before the save, and one after it.")
    with tempfile.TemporaryDirectory(prefix="mesh-harness-") as root:
        checkpoint = new_checkpoint(Path(root), (len(workload.batches) + 1) // 2)

        def with_and_without_saving() -> tuple[Captured, Captured]:
            uninterrupted = DrivenRun(subject, plan, workload).train()
            driven = DrivenRun(subject, plan, workload)
            driven.train(until=checkpoint.step)
            with plain_errors():
                pending = driven.run.save(checkpoint.folder)
                driven.train()  # an async save must not be caught out by the next step
                finish(pending)
            return uninterrupted, driven.captured

        uninterrupted, saving = zip(*launch(subject, plan, with_and_without_saving, **options), strict=True)
        saved = Saved(subject, plan, workload, options, checkpoint, settled(uninterrupted))
        if problem := next(_saving_problems(saved, settled(saving)), None):
            raise AssertionError(problem)
        yield saved


def check_resumes(saved: Saved, plan: MeshPlan) -> None:
    """Load in new ranks, and train on."""
    __tracebackhide__ = True
    subject, workload, checkpoint = saved.subject, saved.workload, saved.checkpoint
    refuse_misfit(plan, workload)

    def resume() -> Captured:
        with plain_errors():
            driven = DrivenRun(subject, plan, workload, checkpoint)
        return driven.train() if driven.run.steps_done == checkpoint.step else driven.captured

    where = f"saving on {saved.plan}, and loading on {'the same mesh' if plan == saved.plan else plan}"
    try:
        records = settled(launch(subject, plan, resume, **saved.options))
    except Exception as error:
        add_note(error, f"This happened after {where}.")
        raise
    same_mesh, loaded = plan == saved.plan, [record.start for record in records]
    due = saved.state_at(checkpoint.step)
    if problem := next(state_problems(loaded, due, same_mesh=same_mesh, own_buffers=False), None):
        raise AssertionError(f"After {where}, {problem}")
    if not same_mesh:  # sums are taken in another order there
        problem = in_one_process(subject, Judge(records, plan, workload, by_rank=True), **saved.options)
    elif problem := next(_run_problems(records, saved, "the uninterrupted run"), None):
        # These count only if they have an effect: DDP, for one, gives every rank rank 0's buffers anyway.
        causes = chain(
            state_problems(loaded, due), rng_problems(loaded, saved.uninterrupted, checkpoint.step)
        )
        if cause := next(causes, None):
            raise AssertionError(
                f"After {where}, {cause}\nThe rest of the state is right, but training goes wrong. {problem}"
            )
    if problem:
        raise AssertionError(f"After {where}, the state is right, but training goes wrong. {problem}")


def new_checkpoint(root: Path, step: int) -> Checkpoint:
    folder = root / f"step-{step}"
    folder.mkdir()
    return Checkpoint(folder, step)


def finish(pending: Any) -> None:
    """Wait for an async save."""
    future = getattr(pending, "upload_completion", pending)
    if hasattr(future, "result"):
        future.result()


@contextmanager
def plain_errors() -> Iterator[None]:
    """torch's CheckpointException is no Exception, so it would pass through callers' handlers."""
    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise RuntimeError(f"{type(cause).__name__} in torch's checkpoint on rank {rank}: {cause}") from error


def _saving_problems(saved: Saved, saving: Sequence[Captured]) -> Iterator[str]:
    step = saved.checkpoint.step
    weights = [
        {key: each.tensors[key] for key in each.tensors if key.kind == WEIGHT}
        for each in saved.state_at(step)
    ]
    for problem in unequal_replicas(weights, saved.plan, across_tp=True):
        yield f"No checkpoint can bring this run back, because before the save, {problem}"
    before = [record.steps[step - 1].after for record in saving]
    for problem in state_problems(before, saved.state_at(step), "the first run"):
        yield f"Two runs from the same seeds differ before any save: {problem}"
    for problem in _run_problems(saving, saved, "a run that does not save"):
        yield f"Saving changes the run. {problem}"
    if not any(path.is_file() for path in saved.checkpoint.folder.rglob("*")):
        yield "The save wrote no file into the folder that it was given."


def _run_problems(records: Sequence[Captured], saved: Saved, other: str) -> Iterator[str]:
    first = records[0].start.steps_done
    for step in range(saved.checkpoint.step + 1, len(saved.workload.batches) + 1):
        if any(len(record.steps) < step - first for record in records):
            yield f"Step {step} was never taken."
        found = [record.steps[step - first - 1].after for record in records]
        for problem in state_problems(found, saved.state_at(step), other):
            yield f"At step {step}, {problem}"
