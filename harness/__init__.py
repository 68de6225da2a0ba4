"""Run, watch and check multi-rank PyTorch programs.

Names load on first use, so that `import harness` costs nothing and imports no torch.
Only the names in `__all__`, `harness.composer` and `harness.plan.strategies` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.audit.record.api import assert_same_training
    from harness.checks.api import assert_checkpoint_round_trips, assert_trains_like_one_process
    from harness.checks.simulate import simulate
    from harness.errors import (
        ColdGroup,
        Deadlock,
        GpuWarning,
        Mismatch,
        RankDied,
        RunError,
        RunTimeout,
        StreamRace,
        TrainingFault,
    )
    from harness.intercept.warm import expect_warm_groups
    from harness.launch.api import run
    from harness.mesh import build_mesh, device, warm_up
    from harness.plan import MeshPlan, PlanError, load_plan, plan_mesh
    from harness.stalls.attach import attach

__version__ = "0.1.0"

__all__ = [
    "ColdGroup",
    "Deadlock",
    "GpuWarning",
    "MeshPlan",
    "Mismatch",
    "PlanError",
    "RankDied",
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
    "harness.audit.record.api": ("assert_same_training",),
    "harness.checks.api": ("assert_checkpoint_round_trips", "assert_trains_like_one_process"),
    "harness.checks.simulate": ("simulate",),
    "harness.errors": (
        "ColdGroup",
        "Deadlock",
        "GpuWarning",
        "Mismatch",
        "RankDied",
        "RunError",
        "RunTimeout",
        "StreamRace",
        "TrainingFault",
    ),
    "harness.launch.api": ("run",),
    "harness.mesh": ("build_mesh", "device", "warm_up"),
    "harness.intercept.warm": ("expect_warm_groups",),
    "harness.plan": ("MeshPlan", "PlanError", "load_plan", "plan_mesh"),
    "harness.stalls.attach": ("attach",),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(home), name)
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
