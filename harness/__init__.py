"""Run, watch and check multi-rank PyTorch programs.

Names load on first use, so that `import harness` costs nothing and imports no torch.
Only the names in `__all__`, `harness.composer` and `harness.plan.strategies` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness._util.errors import (
        ColdGroup,
        Deadlock,
        FileRace,
        GpuWarning,
        InternalError,
        Mismatch,
        RankDied,
        ResumeFault,
        RunError,
        RunTimeout,
        StreamRace,
        TrainingFault,
    )
    from harness.composer.check.simulate import simulate
    from harness.composer.config.reader import load_plan
    from harness.hangs.live.attach import attach
    from harness.intercept.warm import expect_warm_groups
    from harness.mesh.build import build_mesh, device, warm_up
    from harness.mesh.degrees import plan_mesh
    from harness.mesh.plan import MeshPlan, PlanError
    from harness.runtime.api import run
    from harness.training.checks.api import assert_checkpoint_round_trips, assert_trains_like_one_process
    from harness.training.diff import assert_same_training

__version__ = "0.1.0"

__all__ = [
    "ColdGroup",
    "Deadlock",
    "FileRace",
    "GpuWarning",
    "InternalError",
    "MeshPlan",
    "Mismatch",
    "PlanError",
    "RankDied",
    "ResumeFault",
    "RunError",
    "RunTimeout",
    "StreamRace",
    "TrainingFault",
    "assert_checkpoint_round_trips",
    "assert_same_training",
    "assert_trains_like_one_process",
    "attach",
    "build_mesh",
    "device",
    "expect_warm_groups",
    "load_plan",
    "plan_mesh",
    "run",
    "simulate",
    "warm_up",
]

_HOMES = {
    "harness.training.diff": ("assert_same_training",),
    "harness.training.checks.api": ("assert_checkpoint_round_trips", "assert_trains_like_one_process"),
    "harness.composer.check.simulate": ("simulate",),
    "harness._util.errors": (
        "ColdGroup",
        "Deadlock",
        "FileRace",
        "GpuWarning",
        "InternalError",
        "Mismatch",
        "RankDied",
        "ResumeFault",
        "RunError",
        "RunTimeout",
        "StreamRace",
        "TrainingFault",
    ),
    "harness.runtime.api": ("run",),
    "harness.mesh.build": ("build_mesh", "device", "warm_up"),
    "harness.intercept.warm": ("expect_warm_groups",),
    "harness.mesh.plan": ("MeshPlan", "PlanError"),
    "harness.mesh.degrees": ("plan_mesh",),
    "harness.composer.config.reader": ("load_plan",),
    "harness.hangs.live.attach": ("attach",),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(home), name)
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
