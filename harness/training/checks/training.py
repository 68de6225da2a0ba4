"""A few steps on a mesh must match the same steps in one process."""

from contextlib import nullcontext
from typing import Any

from harness.intercept.warm import expect_warm_groups
from harness.mesh.plan import MeshPlan
from harness.training.checks.captured import Captured, settled
from harness.training.checks.drive import DrivenRun, launch, refuse_misfit
from harness.training.checks.dropout import without_dropout
from harness.training.checks.judge import Judge, start_problems
from harness.training.checks.subject import Subject, Workload


def check_training(subject: Subject, plan: MeshPlan, workload: Workload, **options: Any) -> None:
    __tracebackhide__ = True
    refuse_misfit(plan, workload)

    def trained(dropout: bool) -> list[Captured]:
        __tracebackhide__ = True

        def train() -> Captured:
            with nullcontext() if dropout else without_dropout():
                return DrivenRun(subject, plan, workload).train()

        return settled(launch(subject, plan, train, **options))

    def judged(records: list[Captured], **how: bool) -> Any:
        __tracebackhide__ = True
        return in_one_process(subject, Judge(records, plan, workload, **how), **options)

    records = trained(dropout=True)
    problem = next(start_problems(records, plan, workload), None) or judged(records, only_if_steady=True)
    if problem == Judge.DRAWS:
        # Only without dropout can the mesh be held to the whole batch.
        problem = judged(trained(dropout=False), dropout=False) or judged(records)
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
