"""From an explicit grid of ranks to a plan."""

from collections import Counter
from dataclasses import replace
from numbers import Integral

from harness._util.wording import brief, listed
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

_ROW = (list, tuple, range)


def plan_from_grid(world_size: int, grid: object, degrees: dict[str, int]) -> MeshPlan:
    shape, ranks = flatten(grid)
    _check_each_rank_once(ranks, shape, world_size)
    sizes = _name_axes(shape, degrees)
    plan = MeshPlan(tuple(sizes), tuple(sizes.values()))
    if ranks != list(range(world_size)):
        plan = replace(plan, order=tuple(ranks))
        _check_ascending(plan)
    return plan


def flatten(grid: object) -> tuple[tuple[int, ...], list[int]]:
    """The shape of a rectangular grid, and its ranks row by row."""
    if not isinstance(grid, _ROW):
        raise PlanError(f"The grid must be a list of ranks or of rows of ranks, not {brief(grid)}.")
    shape: list[int] = []
    level: list[object] = [grid]
    while rows := [item for item in level if isinstance(item, _ROW)]:
        if len(rows) < len(level):
            stray = next(item for item in level if not isinstance(item, _ROW))
            raise PlanError(f"The grid is ragged: it has {brief(stray)} beside the row {brief(rows[0])}.")
        if len(shape) == 3:
            raise PlanError("The grid has more than 3 levels. The most is replicate x shard x tensor.")
        if any(row[MAX_WORLD_SIZE // len(rows) :] for row in rows):
            raise PlanError(f"The grid has more than {MAX_WORLD_SIZE} ranks, the largest world size.")
        for row in rows:
            if not row:
                raise PlanError(f"The grid {'has an empty row' if shape else 'is empty'}.")
            if len(row) != len(rows[0]):
                raise PlanError(
                    f"The grid is ragged: {brief(rows[0])} has length {len(rows[0])}, "
                    f"but {brief(row)} has length {len(row)}."
                )
        shape.append(len(rows[0]))
        level = [item for row in rows for item in row]
    return tuple(shape), [_rank(item) for item in level]


def _rank(item: object) -> int:
    if isinstance(item, bool) or not isinstance(item, int | Integral):
        raise PlanError(f"The grid's ranks must be integers, not {brief(item)} ({type(item).__name__}).")
    return int(item)


def _check_each_rank_once(ranks: list[int], shape: tuple[int, ...], world_size: int) -> None:
    counts, expected = Counter(ranks), range(len(ranks))
    faults = {
        "repeats": [rank for rank, count in counts.items() if count > 1],
        "misses": [rank for rank in expected if rank not in counts],
        "has no place for": [rank for rank in counts if rank not in expected],
    }
    found = [f"{verb} {listed([brief(rank) for rank in which])}" for verb, which in faults.items() if which]
    if found:
        raise PlanError(
            f"A grid of {len(ranks)} must hold each rank from 0 to {len(ranks) - 1} once, "
            f"but this one {'; it '.join(found)}."
        )
    if len(ranks) != world_size:
        arithmetic = f"{_times(shape)} = " if len(shape) > 1 else ""
        raise PlanError(
            f"The grid holds {arithmetic}{len(ranks)} ranks, but the world size is {world_size}.\n"
            f"What would fit:\n  a world size of {len(ranks)}\n  a grid of the ranks 0 to {world_size - 1}"
        )


def _name_axes(shape: tuple[int, ...], degrees: dict[str, int]) -> dict[str, int]:
    names = {1: [SHARD], 2: [REPLICATE, SHARD], 3: [REPLICATE, SHARD, TENSOR]}[len(shape)]
    # A tensor degree of 1 needs no level of its own, so it claims one only if that level has size 1.
    if len(shape) == 2 and TENSOR in degrees and (degrees[TENSOR] != 1 or shape[1] == 1):
        names = [SHARD, TENSOR]
    sizes = dict(zip(names, shape, strict=True))
    for axis, degree in degrees.items():
        if degree not in (-1, sizes.get(axis, 1)):
            layout = " x ".join(f"{SHORT_NAME[name]} {size}" for name, size in sizes.items())
            fix = f"Set it to {sizes[axis]}" if axis in sizes else "Give the grid a level for it"
            raise PlanError(
                f"{DEGREE_KEY[axis]} is {degree}, which contradicts the grid ({layout}). "
                f"{fix}, or leave it out."
            )
    return {axis: sizes.get(axis, 1) for axis in (REPLICATE, SHARD, TENSOR) if axis in sizes | degrees}


def _check_ascending(plan: MeshPlan) -> None:
    """Torch sorts a group's ranks, so collectives follow rank order while DTensor follows the grid.

    The two must agree wherever a tensor is split. Replicas are all alike, so they may be in any order.
    """
    for axis in (SHARD, TENSOR):
        for group in plan.groups(axis) if axis in plan.names else ():
            if group != sorted(group):
                raise PlanError(
                    f"The grid's {SHORT_NAME[axis]} group {brief(group)} is not in ascending order. "
                    "Torch sorts each group's ranks, so it would mix up the pieces of a tensor, and "
                    "gradients or checkpoints would be wrong with no error. "
                    f"Write it as {brief(sorted(group))}."
                )


def _times(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))
