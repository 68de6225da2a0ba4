"""Hypothesis strategies for meshes, to test your own code against any layout.

    from hypothesis import given
    from harness.plan import strategies

    @given(strategies.plans(max_world_size=64))
    def test_every_rank_has_a_place(plan): ...

They need the `hypothesis` package. The degree strategies give keyword arguments for `plan_mesh`.
"""

import math
from typing import Any

from hypothesis import strategies as st

from harness.mesh.degrees import plan_mesh
from harness.mesh.plan import MAX_WORLD_SIZE, REPLICATE, SHARD, TENSOR, MeshPlan

__all__ = ["degrees", "grid_plans", "invalid_degrees", "plans", "valid_degrees"]

_AXES = ("replicate", "shard", "tensor")


@st.composite
def valid_degrees(draw: st.DrawFn, max_world_size: int = MAX_WORLD_SIZE) -> dict[str, Any]:
    """`world_size`, `replicate`, `shard` and `tensor` that fit. Axes may be None, 1 or -1."""
    axes = [axis for axis in _AXES if axis == "shard" or draw(st.booleans())]
    sizes: dict[str, int] = {}
    for axis in draw(st.permutations(axes)):  # whichever is drawn first has the most room
        sizes[axis] = draw(_sizes(max_world_size // math.prod(sizes.values())))
    inferred = draw(st.sampled_from([None, *axes]))
    given = {axis: -1 if axis == inferred else sizes.get(axis) for axis in _AXES}
    return {"world_size": math.prod(sizes.values()), **given}


@st.composite
def invalid_degrees(draw: st.DrawFn, max_world_size: int = MAX_WORLD_SIZE) -> dict[str, Any]:
    """Arguments that `plan_mesh` refuses: a misfit, two -1s, a degree below 1, or a wrong type."""
    arguments = draw(valid_degrees(max_world_size))
    world_size = arguments["world_size"]
    axis, other = draw(st.permutations(_AXES))[:2]
    non_divisors = st.integers(2, 2 * world_size + 1).map(lambda n: n if world_size % n else world_size + 1)
    faults: list[st.SearchStrategy[dict[str, Any]]] = [
        st.fixed_dictionaries({axis: non_divisors}),
        st.just({axis: -1, other: -1}),
        st.fixed_dictionaries({axis: st.just(0) | st.integers(-max_world_size - 1, -2)}),
        st.fixed_dictionaries({axis: st.sampled_from([True, False, 2.0, 1.5, "2"])}),
    ]
    if world_size > 1:  # degrees that each divide the world, but together miss it
        faults.append(st.just({"replicate": world_size, "shard": world_size}))
        faults.append(st.just({"replicate": None, "shard": 1, "tensor": None}))
    return arguments | draw(st.one_of(faults))


def degrees(max_world_size: int = MAX_WORLD_SIZE) -> st.SearchStrategy[dict[str, Any]]:
    """Arguments for `plan_mesh`, valid or not."""
    return valid_degrees(max_world_size) | invalid_degrees(max_world_size)


def plans(max_world_size: int = MAX_WORLD_SIZE) -> st.SearchStrategy[MeshPlan]:
    """Plans with their ranks in order, as Composer's degrees give them."""
    return valid_degrees(max_world_size).map(lambda arguments: plan_mesh(**arguments))


@st.composite
def grid_plans(draw: st.DrawFn, max_world_size: int = 64) -> MeshPlan:
    """Plans with their ranks in any order that trains correctly, strided ones included."""
    plan = draw(plans(max_world_size))
    shard, tensor = plan.degree(SHARD) or 1, plan.degree(TENSOR) or 1
    shuffled = draw(st.permutations(range(plan.world_size)))
    order: list[int] = []
    for start in range(0, plan.world_size, shard * tensor):
        rows = [sorted(shuffled[row : row + tensor]) for row in range(start, start + shard * tensor, tensor)]
        columns = [sorted(column) for column in zip(*rows, strict=True)]  # this leaves the rows sorted
        order += [rank for row in zip(*columns, strict=True) for rank in row]
    grid = MeshPlan(plan.names, plan.shape, tuple(order)).ranks
    return plan_mesh(plan.world_size, plan.degree(REPLICATE), shard, plan.degree(TENSOR), grid=grid)


def _sizes(largest: int) -> st.SearchStrategy[int]:
    powers_of_two = st.integers(0, largest.bit_length() - 1).map(lambda exponent: 1 << exponent)
    return st.integers(1, min(largest, 8)) | powers_of_two | st.integers(1, largest)
