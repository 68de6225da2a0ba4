"""From degrees to a plan, by Composer's rules."""

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

from harness._util.wording import brief, listed
from harness.mesh.grid import plan_from_grid
from harness.mesh.plan import (
    DEGREE_KEY,
    MAX_WORLD_SIZE,
    REPLICATE,
    SHARD,
    SHORT_NAME,
    TENSOR,
    MeshPlan,
    PlanError,
)


def plan_mesh(
    world_size: int,
    replicate: int | None = None,
    shard: int = -1,
    tensor: int | None = None,
    *,
    grid: Sequence[Any] | None = None,
) -> MeshPlan:
    """Lay `world_size` ranks out on the replicate, shard and tensor axes, in that order.

    A degree of None leaves its axis out, and one degree may be -1 to take the ranks that are left.
    `grid` places the ranks explicitly. Its levels are shard, replicate x shard (shard x tensor if
    there is a tensor degree), or replicate x shard x tensor. Any degrees given must agree with it.

    Raises `PlanError` for whatever would not fit, or would train wrongly.
    """
    world_size = checked_world_size(world_size)
    given = {REPLICATE: replicate, SHARD: shard, TENSOR: tensor}
    degrees = {
        axis: checked_degree(DEGREE_KEY[axis], degree)
        for axis, degree in given.items()
        if degree is not None or axis == SHARD
    }
    if grid is not None:
        return plan_from_grid(world_size, grid, degrees)
    return MeshPlan(tuple(degrees), _infer_shape(world_size, degrees))


def checked_world_size(value: object, name: str = "The world size") -> int:
    size = _integer(name, value)
    if not 1 <= size <= MAX_WORLD_SIZE:
        raise PlanError(f"{name} is {brief(size)}, but must be from 1 to {MAX_WORLD_SIZE}.")
    return size


def checked_degree(name: str, value: object) -> int:
    degree = _integer(name, value)
    if degree != -1 and not 1 <= degree <= MAX_WORLD_SIZE:
        raise PlanError(
            f"{name} is {brief(degree)}, but must be from 1 to {MAX_WORLD_SIZE}, "
            "or -1 to take the ranks that are left."
        )
    return degree


def _integer(name: str, value: object) -> int:
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:  # arrays and tensors have __index__ whatever they hold
            pass
    raise PlanError(f"{name} must be an integer, not {brief(value)} ({type(value).__name__}).")


def _infer_shape(world_size: int, degrees: dict[str, int]) -> tuple[int, ...]:
    fixed = {axis: degree for axis, degree in degrees.items() if degree != -1}
    free = [axis for axis in degrees if axis not in fixed]
    product = math.prod(fixed.values())
    left, remainder = divmod(world_size, product)

    if len(free) > 1:
        raise PlanError(
            f"Only one degree can be -1, but {listed([DEGREE_KEY[axis] for axis in free])} are. "
            f"Give the others a size that divides the world size {world_size}: {_divisors(world_size)}."
        )
    if free and remainder:
        below = f"{left * product} or " if left else ""
        raise PlanError(
            f"{DEGREE_KEY[free[0]]} cannot be inferred: the world size {world_size} is not a multiple of "
            f"{_arithmetic(fixed)} ({world_size} = {left} x {product} + {remainder}).\n"
            + _would_fit(world_size, degrees, f"{below}{(left + 1) * product}")
        )
    if not free and product != world_size:
        raise PlanError(
            f"The degrees need a world size of {product} ({_arithmetic(fixed)}), but it is {world_size}.\n"
            + _would_fit(world_size, degrees, str(product))
        )
    return tuple(fixed.get(axis, left) for axis in degrees)


def _arithmetic(fixed: dict[str, int]) -> str:
    terms = " x ".join(f"{SHORT_NAME[axis]} {degree}" for axis, degree in fixed.items())
    return f"{terms} = {math.prod(fixed.values())}" if len(fixed) > 1 else terms


def _would_fit(world_size: int, degrees: dict[str, int], other_worlds: str) -> str:
    """Every way to make the degrees fit by changing one number."""
    fixes = [f"a world size of {other_worlds}"]
    for axis in (axis for axis, degree in degrees.items() if degree != -1):
        others = math.prod(degree for other, degree in degrees.items() if other != axis)
        left, remainder = divmod(world_size, abs(others))
        if not remainder:  # a negative product means that another axis is free to take up the slack
            fixes.append(f"{DEGREE_KEY[axis]} {_divisors(left) if others < 0 else left}")
    if len(fixes) == 1:
        fixes.append(f"degrees that multiply to {world_size}, chosen from {_divisors(world_size)}")
    return "What would fit:" + "".join(f"\n  {fix}" for fix in fixes)


def _divisors(number: int) -> str:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return listed(sorted({*small, *(number // divisor for divisor in small)}), "or")
