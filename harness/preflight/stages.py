"""Runs a config's stages on one subject."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from harness.checks import toy
from harness.checks.checkpoints import check_resumes, saved_run
from harness.checks.drive import launch
from harness.checks.mesh import check_mesh
from harness.checks.simulate import MAX_WORLD_SIZE, simulate
from harness.checks.training import check_training, check_warm_groups
from harness.errors import BackendUnavailable, RunError, RunTimeout
from harness.launch.limits import max_ranks
from harness.plan import Config
from harness.preflight.report import Report, Stage
from harness.preflight.scaling import ScaledJob, fit
from harness.subjects import Subject, Workload, make_subject
from harness.subjects.protocol import Limit, NamedSubject
from harness.subjects.reference import mixed_dtypes

Progress = Callable[[str], AbstractContextManager[Any]]
_COMFORTABLE = 8  # ranks that two cores take through every stage in well under a minute


def check_config(config: Config, name: str, progress: Progress, limit: int | None, timeout: float) -> Report:
    most = min(limit or max_ranks(), max_ranks())
    job = fit(config, most if limit else min(_COMFORTABLE, most), most)
    subject = make_subject(name, job.settings)
    with progress("starting ranks"):
        limits = _limits(name, subject, job, most, timeout)
    stages: list[Stage] = []
    for stage in _STAGES:
        if reason := limits.get(stage):
            stages.append(Stage(stage, "not tried", *reason))
        elif stages and stages[0].verdict != "passed":
            stages.append(Stage(stage, "not tried", "It needs the right mesh."))
        else:
            with progress(stage):
                result = _attempt(stage, subject, job, timeout)
                stages.append(
                    _with_cure(result, subject, job, timeout) if result.verdict == "failed" else result
                )
    if job.plan != config.plan:
        with progress("full size"):
            stages.append(_full_size(config, subject if not limits.get("mesh") else None, timeout))
    return Report(name, job.plan, tuple(stages), (*job.notes, *subject.notes()))


def _workload(job: ScaledJob) -> Workload:
    dtypes = mixed_dtypes(job.settings.fsdp).values()
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)
    return toy.workload(job.plan, steps=2, precision=coarsest)


def _mesh(subject: Subject, job: ScaledJob, timeout: float) -> str:
    check_mesh(subject, job.plan, timeout=timeout)
    return f"{job.plan}, and each axis joins the right ranks."


def _warm_groups(subject: Subject, job: ScaledJob, timeout: float) -> str:
    check_warm_groups(subject, job.plan, _workload(job), timeout=timeout)
    return "No group is first used during a training step."


def _training(subject: Subject, job: ScaledJob, timeout: float) -> str:
    check_training(subject, job.plan, _workload(job), timeout=timeout)
    return "Loss, gradients, weights and optimizer state match one process."


def _checkpoint(subject: Subject, job: ScaledJob, timeout: float) -> str:
    with saved_run(subject, job.plan, _workload(job), timeout=timeout) as saved:
        check_resumes(saved, job.plan)
    return "It loads bit for bit in new ranks, and training resumes exactly."


_STAGES = {"mesh": _mesh, "warm groups": _warm_groups, "training": _training, "checkpoint": _checkpoint}


def _attempt(stage: str, subject: Subject, job: ScaledJob, timeout: float) -> Stage:
    return _judged(stage, lambda: _STAGES[stage](subject, job, timeout))


def _judged(stage: str, work: Callable[[], str]) -> Stage:
    try:
        return Stage(stage, "passed", work())
    except RunTimeout as error:  # a proven hang is a Deadlock, so this may be only a slow machine
        return Stage(stage, "not tried", str(error), "Raise --timeout, or lower --max-ranks.")
    except BackendUnavailable as error:
        return Stage(stage, "not tried", str(error))
    except (AssertionError, RunError) as error:
        return Stage(stage, "failed", str(error) or repr(error))
    except Exception as error:
        return Stage(stage, "failed", f"{type(error).__name__}: {error}")


def _with_cure(failure: Stage, subject: NamedSubject, job: ScaledJob, timeout: float) -> Stage:
    """Recommend another subject only after seeing it work."""
    cure = "Change the setting that this names. `mesh-harness plan` lists the ones that Composer misreads."
    if offer := subject.cure():
        other, how = offer
        if _attempt(failure.name, make_subject(other, job.settings), job, timeout).verdict == "passed":
            cure = f"{how} With it, this stage passes. Try every stage with --subject {other}."
    elif failure.name == "warm groups":
        cure = "Call harness.warm_up(trainer.state.device_mesh) before trainer.fit()."
    return replace(failure, cure=cure)


def _full_size(config: Config, subject: Subject | None, timeout: float) -> Stage:
    if config.plan.world_size > MAX_WORLD_SIZE:
        detail = f"A simulation takes at most {MAX_WORLD_SIZE} ranks."
        return Stage("full size", "not tried", detail, "Check a smaller world with the same axes.")
    preload = subject.preload if subject else ()  # the fork server that is running already
    return _judged(
        "full size", lambda: f"In plain torch: {simulate(config.plan, timeout=timeout, preload=preload)}"
    )


def _limits(name: str, subject: NamedSubject, job: ScaledJob, most: int, timeout: float) -> dict[str, Limit]:
    """By stage."""
    if (size := job.plan.world_size) > most:
        needed = f"These axes need {size} ranks, and the limit is {most}."
        return {"mesh": Limit(needed, "Raise --max-ranks, or MESH_HARNESS_MAX_RANKS.")}
    if limit := subject.missing():
        return {"mesh": limit}
    try:
        limit = launch(subject, job.plan, lambda: subject.training_limit(size), timeout=timeout)[0]
    except Exception as error:
        return {
            "mesh": Limit(
                f"{name} cannot run here: {type(error).__name__}: {error}", "Try another --subject."
            )
        }
    return (
        {"warm groups": limit, "training": Limit(limit.why), "checkpoint": Limit(limit.why)} if limit else {}
    )
