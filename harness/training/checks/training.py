"""A few steps on a mesh must match the same steps in one process."""

from contextlib import nullcontext
from typing import Any

from harness.intercept.warm import expect_warm_groups
from harness.mesh.plan import MeshPlan
from harness.training.checks.captured import Captured, Noted, put_together
from harness.training.checks.drive import DrivenRun, launch, refuse_misfit
from harness.training.checks.dropout import without_dropout
from harness.training.checks.judge import Judge, start_problems
from harness.training.checks.subject import Subject, Workload
from harness.training.pieces import Pieces
from harness.training.update import Update


def check_training(subject: Subject, plan: MeshPlan, workload: Workload, **options: Any) -> None:
    __tracebackhide__ = True
    refuse_misfit(plan, workload)

    def trained(dropout: bool) -> tuple[Captured, Update]:
        __tracebackhide__ = True

        def train() -> tuple[list[Noted], Pieces]:
            with nullcontext() if dropout else without_dropout():
                return (driven := DrivenRun(subject, plan, workload)).train(), driven.built

        noted, built = zip(*launch(subject, plan, train, **options), strict=True)
        return Captured(noted), put_together("the model as it was built", built)

    def judged(run: Captured, **how: bool) -> Any:
        __tracebackhide__ = True
        return in_one_process(subject, Judge(run, plan, workload, **how), **options)

    run, built = trained(dropout=True)
    for problem in start_problems(run, built, workload):
        raise AssertionError(f"Before the first step, {problem}")
    if (problem := judged(run, only_if_steady=True)) == Judge.DRAWS:
        # Only without dropout can the mesh be held to the whole batch.
        problem = judged(trained(dropout=False)[0], dropout=False) or judged(run)
    if problem:
        raise AssertionError(problem)


def check_warm_groups(subject: Subject, plan: MeshPlan, workload: Workload, **options: Any) -> None:
    """No group may be used for the first time in a training step."""
    __tracebackhide__ = True

    def first_step() -> None:
        driven = DrivenRun(subject, plan, workload)
        with expect_warm_groups():
            driven.train(until=1)

    launch(subject, plan, first_step, **options)


def in_one_process(subject: Subject, judge: Judge, **options: Any) -> Any:
    """The first difference from one process, which runs apart from whatever the subject has patched."""
    __tracebackhide__ = True
    options = {name: value for name, value in options.items() if name not in ("debug_rank", "trace")}
    return launch(subject, None, judge.first_problem, **options)[0]
