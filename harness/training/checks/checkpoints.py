"""A checkpoint must bring a run back bit for bit, in new ranks, on its own mesh and on others."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException

from harness._util.errors import add_note
from harness.mesh.plan import MeshPlan
from harness.training.checks.captured import Captured, Noted
from harness.training.checks.drive import DrivenRun, launch, refuse_misfit
from harness.training.checks.judge import Judge
from harness.training.checks.states import rng_problems, state_problems
from harness.training.checks.subject import Checkpoint, Subject, Workload
from harness.training.checks.training import in_one_process
from harness.training.rules.replicas import EqualWeights
from harness.training.update import Update


@dataclass
class Saved:
    """A run that saved on its way, and how to start others like it."""

    subject: Subject
    plan: MeshPlan
    workload: Workload
    options: dict[str, Any]
    checkpoint: Checkpoint
    uninterrupted: Captured

    def after(self, step: int, name: str = "the saved run") -> Update:
        return self.uninterrupted.after(step, name)


@contextmanager
def saved_run(subject: Subject, plan: MeshPlan, workload: Workload, **options: Any) -> Iterator[Saved]:
    """Train, saving before the last step or two, and check that saving changed nothing."""
    __tracebackhide__ = True
    refuse_misfit(plan, workload)
    if len(workload.batches) < 2:
        raise ValueError("A round trip needs at least 2 batches: one before the save, and one after it.")
    with tempfile.TemporaryDirectory(prefix="mesh-harness-") as root:
        checkpoint = new_checkpoint(Path(root), (len(workload.batches) + 1) // 2)

        def with_and_without_saving() -> tuple[list[Noted], list[Noted]]:
            uninterrupted = DrivenRun(subject, plan, workload).train()
            driven = DrivenRun(subject, plan, workload)
            driven.train(until=checkpoint.step)
            with plain_errors():
                pending = driven.run.save(checkpoint.folder)
                driven.train()  # an async save must not be caught out by the next step
                finish(pending)
            return uninterrupted, driven.noted

        uninterrupted, saving = zip(*launch(subject, plan, with_and_without_saving, **options), strict=True)
        saved = Saved(subject, plan, workload, options, checkpoint, Captured(uninterrupted))
        if problem := next(_saving_problems(saved, Captured(saving)), None):
            raise AssertionError(problem)
        yield saved


def check_resumes(saved: Saved, plan: MeshPlan) -> None:
    """Load in new ranks, and train on."""
    __tracebackhide__ = True
    subject, workload, checkpoint = saved.subject, saved.workload, saved.checkpoint
    refuse_misfit(plan, workload)

    def resume() -> list[Noted]:
        with plain_errors():
            driven = DrivenRun(subject, plan, workload, checkpoint)
        return driven.train() if driven.run.steps_done == checkpoint.step else driven.noted

    where = f"saving on {saved.plan}, and loading on {'the same mesh' if plan == saved.plan else plan}"
    try:
        run = Captured(launch(subject, plan, resume, **saved.options))
    except Exception as error:
        add_note(error, f"This happened after {where}.")
        raise
    same_mesh, loaded, due = plan == saved.plan, run.after(run.start), saved.after(checkpoint.step)
    if problem := next(state_problems(loaded, due, same_mesh=same_mesh, own_buffers=False), None):
        raise AssertionError(f"After {where}, {problem}")
    if not same_mesh:  # sums are taken in another order there
        problem = in_one_process(subject, Judge(run, plan, workload, by_rank=True), **saved.options)
    elif problem := next(_run_problems(run, saved, "the uninterrupted run"), None):
        # These count only if they have an effect: DDP, for one, gives every rank rank 0's buffers anyway.
        causes = chain(
            state_problems(loaded, due), rng_problems(loaded, due, saved.after(len(workload.batches)))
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


def _saving_problems(saved: Saved, saving: Captured) -> Iterator[str]:
    step = saved.checkpoint.step
    if fault := saved.uninterrupted.fault(step, EqualWeights, exact=True):
        yield f"No checkpoint can bring this run back, because before the save, {fault}"
    for problem in state_problems(saving.after(step), saved.after(step, "the first run")):
        yield f"Two runs from the same seeds differ before any save: {problem}"
    for problem in _run_problems(saving, saved, "a run that does not save"):
        yield f"Saving changes the run. {problem}"
    if not any(path.is_file() for path in saved.checkpoint.folder.rglob("*")):
        yield "The save wrote no file into the folder that it was given."


def _run_problems(run: Captured, saved: Saved, other: str) -> Iterator[str]:
    for step in range(saved.checkpoint.step + 1, len(saved.workload.batches) + 1):
        if step > run.end:
            yield f"Step {step} was never taken."
        for problem in state_problems(run.after(step), saved.after(step, other)):
            yield f"At step {step}, {problem}"
