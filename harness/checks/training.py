"""A few steps on a mesh must match the same steps in one process."""

from typing import Any

from harness.checks.capture import Captured
from harness.checks.drive import DrivenRun, launch, refuse_misfit
from harness.checks.judge import start_problems, step_problems
from harness.intercept.warm import expect_warm_groups
from harness.plan import MeshPlan
from harness.subjects import Subject, Workload


def check_training(subject: Subject, plan: MeshPlan, workload: Workload, **options: Any) -> None:
    __tracebackhide__ = True
    refuse_misfit(plan, workload)
    records = launch(subject, plan, lambda: DrivenRun(subject, plan, workload).train(), **options)
    if problem := next(start_problems(records, plan), None) or judge(
        subject, plan, workload, records, **options
    ):
        raise AssertionError(problem)


def check_warm_groups(subject: Subject, plan: MeshPlan, workload: Workload, **options: Any) -> None:
    """No group may be used for the first time in a training step."""
    __tracebackhide__ = True

    def first_step() -> None:
        driven = DrivenRun(subject, plan, workload)
        with expect_warm_groups():
            driven.train(until=1)

    launch(subject, plan, first_step, **options)


def judge(
    subject: Subject, plan: MeshPlan, workload: Workload, records: list[Captured], **options: Any
) -> Any:
    """The first difference from one process, which runs apart from whatever the subject has patched."""
    __tracebackhide__ = True
    options = {name: value for name, value in options.items() if name not in ("debug_rank", "trace")}
    return launch(subject, None, lambda: next(step_problems(records, plan, workload), None), **options)[0]
