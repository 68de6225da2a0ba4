"""Runs a config's stages on one subject."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

import harness.composer
from harness.checks import toy
from harness.checks.checkpoints import check_resumes, saved_run
from harness.checks.mesh import check_mesh
from harness.checks.simulate import MAX_WORLD_SIZE, simulate
from harness.checks.training import check_training, check_warm_groups, launch
from harness.composer.edits import HOW_TO_INSTALL
from harness.errors import BackendUnavailable, RunError, RunTimeout
from harness.launch.limits import max_ranks
from harness.mesh import device
from harness.plan import Config
from harness.preflight.report import Report, Stage
from harness.preflight.trial import Trial, fit
from harness.subjects import Subject, Workload, composer_is_installed, make_subject
from harness.subjects.reference import mixed_dtypes

Progress = Callable[[str], AbstractContextManager[Any]]
_COMFORTABLE = 8  # ranks that two cores take through every stage in well under a minute


def check_config(config: Config, name: str, progress: Progress, limit: int | None, timeout: float) -> Report:
    most = min(limit or max_ranks(), max_ranks())
    trial = fit(config, most if limit else min(_COMFORTABLE, most), most)
    subject = make_subject(name, trial.settings)
    with progress("starting ranks"):
        obstacles = _obstacles(name, subject, trial, most, timeout)
    stages: list[Stage] = []
    for stage in _STAGES:
        if obstacle := obstacles.get(stage):
            stages.append(Stage(stage, "not tried", *obstacle))
        elif stages and stages[0].verdict != "passed":
            stages.append(Stage(stage, "not tried", "It needs the right mesh."))
        else:
            with progress(stage):
                result = _attempt(stage, subject, trial, timeout)
                stages.append(
                    _with_cure(result, name, trial, timeout) if result.verdict == "failed" else result
                )
    if trial.plan != config.plan:
        with progress("full size"):
            stages.append(_full_size(config, subject if not obstacles.get("mesh") else None, timeout))
    notes = trial.notes
    if name == "reference":
        notes += ("The reference is plain torch. It shows that the layout is sound, not what Composer does.",)
    elif config.fsdp_version == 2 and trial.settings.block == "fsdp":
        notes += ("FSDP_VERSION=2 was set for Composer. Your job needs it too.",)
    return Report(name, trial.plan, tuple(stages), notes)


def _workload(trial: Trial) -> Workload:
    dtypes = mixed_dtypes(trial.settings.fsdp).values()
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)
    return toy.workload(trial.plan, steps=2, precision=coarsest)


def _mesh(subject: Subject, trial: Trial, timeout: float) -> str:
    check_mesh(subject, trial.plan, timeout=timeout)
    return f"{trial.plan}, and each axis joins the right ranks."


def _warm_groups(subject: Subject, trial: Trial, timeout: float) -> str:
    check_warm_groups(subject, trial.plan, _workload(trial), timeout=timeout)
    return "No group is first used during a training step."


def _training(subject: Subject, trial: Trial, timeout: float) -> str:
    check_training(subject, trial.plan, _workload(trial), timeout=timeout)
    return "Loss, gradients, weights and optimizer state match one process."


def _checkpoint(subject: Subject, trial: Trial, timeout: float) -> str:
    with saved_run(subject, trial.plan, _workload(trial), timeout=timeout) as saved:
        check_resumes(saved, trial.plan)
    return "It loads bit for bit in new ranks, and training resumes exactly."


_STAGES = {"mesh": _mesh, "warm groups": _warm_groups, "training": _training, "checkpoint": _checkpoint}


def _attempt(stage: str, subject: Subject, trial: Trial, timeout: float) -> Stage:
    return _judged(stage, lambda: _STAGES[stage](subject, trial, timeout))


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


def _with_cure(failure: Stage, name: str, trial: Trial, timeout: float) -> Stage:
    """Recommend the patch only after seeing it work."""
    cure = "Change the setting that this names. `mesh-harness plan` lists the ones that Composer misreads."
    if name == "composer" and trial.settings.fsdp_version == 2:
        patched = make_subject("composer-patched", trial.settings)
        if _attempt(failure.name, patched, trial, timeout).verdict == "passed":
            cure = (
                "Call harness.composer.patch() before making the Trainer. With it, this stage passes. "
                "Try every stage with --subject composer-patched."
            )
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


def _obstacles(
    name: str, subject: Subject, trial: Trial, most: int, timeout: float
) -> dict[str, tuple[str, str]]:
    """Why a stage cannot be tried here, and how to go further."""
    if trial.plan.world_size > most:
        needed = f"These axes need {trial.plan.world_size} ranks, and the limit is {most}."
        return {"mesh": (needed, "Raise --max-ranks, or MESH_HARNESS_MAX_RANKS.")}
    if name != "reference" and not composer_is_installed():
        return {"mesh": ("Composer is not installed.", f"{HOW_TO_INSTALL} Or pass --subject reference.")}
    version = trial.settings.fsdp_version
    try:
        world = trial.plan if version == 1 else None  # only FSDP1 asks whether this many ranks get GPUs
        on_gpu = launch(subject, world, lambda: _survey(name, version), timeout=timeout)[0]
    except Exception as error:
        cure = "" if name == "reference" else f"{HOW_TO_INSTALL} Or pass --subject reference."
        return {"mesh": (f"{name} cannot run here: {type(error).__name__}: {error}", cure)}
    if version == 2 or (on_gpu and name != "reference"):
        return {}
    why = "The reference has no FSDP1." if name == "reference" else "Composer's FSDP1 needs CUDA."
    further = (
        f"Run this with --subject composer on a machine with {trial.plan.world_size} GPUs, "
        "or try the same layout under FSDP2 with --fsdp-version 2."
    )
    return {"warm groups": (why, further), "training": (why, ""), "checkpoint": (why, "")}


def _survey(name: str, fsdp_version: int) -> bool:
    """On a rank: raise if this Composer cannot take the config at all, else say whether there is a GPU."""
    if name != "reference":
        from composer import Trainer

        if "parallelism_config" not in inspect.signature(Trainer).parameters:
            raise ImportError("this Composer has no parallelism_config")
        if fsdp_version == 2 and "FSDP_VERSION" not in inspect.getsource(
            inspect.getmodule(Trainer) or Trainer
        ):
            raise ImportError("this Composer cannot read a config as FSDP2")
    if name == "composer-patched":
        harness.composer.patch()
    return device().type == "cuda"
