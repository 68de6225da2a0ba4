"""Run, watch and check multi-rank PyTorch programs.

Names load on first use, so that `import harness` costs nothing and imports no torch.
Only the names in `__all__`, `harness.composer` and `harness.plan.strategies` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.plan import MeshPlan, PlanError, load_plan, plan_mesh

__all__ = [
    "MeshPlan",
    "PlanError",
    "load_plan",
    "plan_mesh",
]

_HOMES = {
    "harness.plan": ("MeshPlan", "PlanError", "load_plan", "plan_mesh"),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(home), name)
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
