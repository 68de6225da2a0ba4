"""What mesh a set of degrees, a grid of ranks or a config file asks for. Imports no torch."""

from harness.plan.config import load_plan, read_config
from harness.plan.infer import plan_mesh
from harness.plan.model import REPLICATE, SHARD, TENSOR, Config, MeshPlan, PlanError

__all__ = [
    "REPLICATE",
    "SHARD",
    "TENSOR",
    "Config",
    "MeshPlan",
    "PlanError",
    "load_plan",
    "plan_mesh",
    "read_config",
]
