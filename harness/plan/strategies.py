"""The public name of `harness.mesh.strategies`."""

from harness.mesh.strategies import degrees, grid_plans, invalid_degrees, plans, valid_degrees

__all__ = ["degrees", "grid_plans", "invalid_degrees", "plans", "valid_degrees"]
