"""What mesh a set of degrees, a grid of ranks or a config file asks for. Imports no torch."""

from harness.plan.infer import plan_mesh
from harness.plan.model import REPLICATE, SHARD, TENSOR, MeshPlan, PlanError

__all__ = ["REPLICATE", "SHARD", "TENSOR", "MeshPlan", "PlanError", "plan_mesh"]
