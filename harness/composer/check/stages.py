"""Runs a config's stages on one subject."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from harness._util.errors import BackendUnavailable, RunError, RunTimeout
from harness.composer.check.mesh import check_mesh
from harness.composer.check.report import Report, Stage
from harness.composer.check.scaling import ScaledJob, fit, wants_gpus
from harness.composer.check.simulate import MAX_WORLD_SIZE, simulate
from harness.composer.config.model import Config
from harness.composer.config.trainer import batch_problem
from harness.composer.subjects import make_subject, toy
from harness.composer.subjects.protocol import Limit, NamedSubject
from harness.composer.subjects.reference import dtype_named, mixed_dtypes
from harness.runtime.backends import choice
from harness.runtime.caller import Caller, calling
from harness.runtime.limits import max_ranks
from harness.runtime.options import Options
from harness.training.checks.checkpoints import check_resumes, saved_run
from harness.training.checks.drive import launch
from harness.training.checks.subject import Subject, Workload
from harness.training.checks.training import check_training, check_warm_groups

Progress = Callable[[str], AbstractContextManager[Any]]
_COMFORTABLE = 8  # ranks that two cores take through every stage in well under a minute


class _OnBackend(Caller):
    def __init__(self, backend: str) -> None:
        self._backend = backend

    def options(self) -> Options:
        return Options(backend=self._backend)


def check_config(
    config: Config, name: str, progress: Progress, limit: int | None, timeout: float, backend: str = "auto"
) -> Report:
    most = min(limit or max_ranks(), max_ranks())
    sizes = most if limit else min(_COMFORTABLE, most), most
    chosen, notes = _choose_backend(backend, config, fit(config, *sizes).plan.world_size)
    job = fit(config, *sizes, has_gpus=chosen != "gloo")
    with calling(_OnBackend(chosen)):
        report = _run_stages(config, replace(job, notes=(*notes, *job.notes)), name, progress, most, timeout)
    return replace(report, backend=chosen)


def _choose_backend(requested: str, config: Config, world_size: int) -> tuple[str, list[str]]:
    chosen = choice.place(requested, world_size).backend
    if (requested, chosen) == ("auto", "gloo") and wants_gpus(config):
        try:
            chosen = choice.place("emulated", world_size).backend
        except BackendUnavailable as error:
            return chosen, [f"This config needs CUDA, but {error}"]
    return chosen, ["It ran on emulated GPUs, under the race detector."] if chosen == "emulated" else []


def _run_stages(
    config: Config, job: ScaledJob, name: str, progress: Progress, most: int, timeout: float
) -> Report:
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
                    _with_fix(result, subject, job, timeout) if result.verdict == "failed" else result
                )
    if config.trainer.global_batch is not None:
        stages.append(_batch_size(config))
    if job.plan != config.plan:
        with progress("full size"):
            stages.append(_full_size(config, subject if not limits.get("mesh") else None, timeout))
    return Report(name, job.plan, tuple(stages), (*job.notes, *subject.notes()))


def _workload(job: ScaledJob) -> Workload:
    dtypes = [*mixed_dtypes(job.settings).values()]
    if job.settings.precision != "fp32" and (autocast := dtype_named(job.settings.precision)):
        dtypes.append(autocast)
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)
    workload = toy.workload(job.plan, steps=2, precision=coarsest)
    return replace(workload, model=functools.partial(_build_on, job.init_device, workload.model))


def _build_on(init_device: str, build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """The process that the ranks are compared with has a world of one, and takes its weights from them."""
    on_meta = {"meta": dist.get_world_size() > 1, "mixed": dist.get_rank() > 0}.get(init_device)
    with torch.device("meta" if on_meta else "cpu"):
        return build()


def _batch_size(config: Config) -> Stage:
    size = config.plan.world_size
    if problem := batch_problem(config.trainer, size):
        return Stage("batch size", "failed", problem, "Change it, or llm-foundry will refuse to start.")
    return Stage("batch size", "passed", f"{config.trainer.global_batch} samples divide among {size} ranks.")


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


def _with_fix(failure: Stage, subject: NamedSubject, job: ScaledJob, timeout: float) -> Stage:
    """Recommend another subject only after seeing it work."""
    fix = "Change the setting that this names. `mesh-harness plan` lists the ones that Composer misreads."
    if offer := subject.fix():
        other, how = offer
        if _attempt(failure.name, make_subject(other, job.settings), job, timeout).verdict == "passed":
            fix = f"{how} With it, this stage passes. Try every stage with --subject {other}."
    elif failure.name == "warm groups":
        fix = "Call harness.warm_up(trainer.state.device_mesh) before trainer.fit()."
    return replace(failure, fix=fix)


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
