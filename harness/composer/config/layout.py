"""From the values in a config's blocks to a plan."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from harness._util.wording import brief
from harness.mesh.degrees import checked_degree, plan_mesh
from harness.mesh.grid import flatten
from harness.mesh.plan import DEGREE_KEY, REPLICATE, SHARD, TENSOR, MeshPlan, PlanError

_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(\.[0-9]{0,30})?([eE][-+]?[0-9]{1,2})?")


def whole_number(name: str, value: object) -> int:
    """An integer, also when it is written as "2" or 4.0."""
    number = float(value) if isinstance(value, str) and _NUMBER.fullmatch(value.strip()) else value
    if isinstance(number, bool):
        raise PlanError(
            f"{name} must be a whole number, but it is the boolean {str(number).lower()} "
            "(YAML reads yes, no, on and off as booleans too)."
        )
    if isinstance(number, int) or (isinstance(number, float) and number.is_integer()):
        return int(number)
    hint = " For no value, write null." if value in ("None", "none", "") else ""
    raise PlanError(f"{name} must be a whole number, not {brief(value)}.{hint}")


def with_whole_numbers(block: dict[str, Any], where: str) -> dict[str, Any]:
    """The block, with its degrees and its `device_mesh` as integers."""
    settings = dict(block)
    for key in DEGREE_KEY.values():
        if block.get(key) is not None:
            name = f"{where}.{key}"
            settings[key] = checked_degree(name, whole_number(name, block[key]))
    if (mesh := block.get("device_mesh")) is not None:
        if not isinstance(mesh, list):
            raise PlanError(f"{where}.device_mesh must be a list of ranks, rows or sizes, not {brief(mesh)}.")
        settings["device_mesh"] = _whole_numbers(f"Each entry of {where}.device_mesh", mesh)
    return settings


def _whole_numbers(name: str, items: list[Any]) -> list[Any]:
    return [
        _whole_numbers(name, item) if isinstance(item, list) else whole_number(name, item) for item in items
    ]


@dataclass(frozen=True)
class Layout:
    """What the blocks say of the mesh, before the world size is known."""

    replicate: int | None
    shard: int
    tensor: int | None
    grid: list[Any] | None = None

    @classmethod
    def of(cls, fsdp: dict[str, Any], tp: dict[str, Any] | None) -> "Layout":
        tensor = (tp or {}).get(DEGREE_KEY[TENSOR])
        layout = cls(fsdp.get(DEGREE_KEY[REPLICATE]), fsdp.get(DEGREE_KEY[SHARD]) or -1, tensor)
        mesh = fsdp.get("device_mesh")
        if mesh and 0 not in mesh and not any(isinstance(item, list) for item in mesh):
            return layout._with_shape(mesh)
        return replace(layout, grid=mesh)

    def _with_shape(self, shape: list[int]) -> "Layout":
        if len(shape) > 2:
            raise PlanError(
                f"{brief(shape)} has no rank 0, so it is a shape, but a shape is [shard] or "
                "[replicate, shard]. Count ranks from 0, and put a tensor degree in the TP block."
            )
        degrees: dict[str, Any] = {REPLICATE: self.replicate, SHARD: self.shard}
        for axis, size in zip((SHARD, REPLICATE), [*reversed(shape), None], strict=False):
            if degrees[axis] in (None, -1) or degrees[axis] == size:
                degrees[axis] = size if size is None else checked_degree("A size in the shape", size)
            elif size != -1 and (size, degrees[axis]) != (None, 1):
                raise PlanError(
                    f"{DEGREE_KEY[axis]} is {degrees[axis]}, which contradicts the shape {shape}. "
                    "Remove one of the two."
                )
        return replace(self, replicate=degrees[REPLICATE], shard=degrees[SHARD])

    def implied_world_size(self) -> int | None:
        if self.grid is not None:
            return len(flatten(self.grid)[1])
        degrees = [degree for degree in (self.replicate, self.shard, self.tensor) if degree is not None]
        return None if -1 in degrees else math.prod(degrees)

    def plan(self, world_size: int) -> MeshPlan:
        if self.grid is None:
            return plan_mesh(
                world_size, self.replicate, self.shard, None if self.tensor == 1 else self.tensor
            )
        # A tensor degree of 1 is no axis at all, but a grid that has that level must agree with it.
        tensor = None if self.tensor == 1 and len(flatten(self.grid)[0]) < 3 else self.tensor
        plan = plan_mesh(world_size, self.replicate, self.shard, tensor, grid=self.grid)
        if plan.degree(TENSOR) == 1:
            return replace(plan, names=plan.names[:-1], shape=plan.shape[:-1])
        return plan
