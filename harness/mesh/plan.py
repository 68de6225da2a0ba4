"""The plan of a mesh: named axes over a grid of ranks."""

import math
from dataclasses import dataclass
from typing import Any

REPLICATE = "data_parallel_replicate"
SHARD = "data_parallel_shard"
TENSOR = "tensor_parallel"

# Messages call the degrees what configs call them.
DEGREE_KEY = {axis: f"{axis}_degree" for axis in (REPLICATE, SHARD, TENSOR)}
SHORT_NAME = {REPLICATE: "replicate", SHARD: "shard", TENSOR: "tensor"}

MAX_WORLD_SIZE = 2**20


class PlanError(ValueError):
    """The degrees, the grid or the config file describe no mesh that would train correctly."""


@dataclass(frozen=True)
class MeshPlan:
    """A mesh that needs no process group. Get one from `plan_mesh` or `load_plan`."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None
    """The ranks row by row, or None when they simply count up from 0."""

    @property
    def world_size(self) -> int:
        return math.prod(self.shape)

    @property
    def ranks(self) -> list[Any]:
        """The grid of ranks, as lists nested one level for each axis."""
        nested: list[Any] = list(self._flat)
        for size in reversed(self.shape[1:]):
            nested = [nested[start : start + size] for start in range(0, len(nested), size)]
        return nested

    def degree(self, axis: str) -> int | None:
        """The size of an axis, or None if this mesh does not have it."""
        return self.shape[self.names.index(axis)] if axis in self.names else None

    def groups(self, axis: str) -> list[list[int]]:
        """The sets of ranks that communicate along an axis, each in the grid's order."""
        return [self.group(axis, index) for index in range(self.world_size // self._size_and_step(axis)[0])]

    def group(self, axis: str, index: int) -> list[int]:
        """`groups(axis)[index]`, without making the others."""
        size, step = self._size_and_step(axis)
        outer, inner = divmod(range(self.world_size // size)[index], step)
        start = outer * size * step + inner
        return list(self._flat[start : start + size * step : step])

    def coordinate(self, rank: int) -> tuple[int, ...]:
        """Where a rank sits: one index for each axis."""
        if rank not in range(self.world_size):
            raise PlanError(f"Rank {rank} is not in this mesh, which has ranks 0 to {self.world_size - 1}.")
        position = self._flat.index(rank)
        return tuple(position // step % size for size, step in map(self._size_and_step, self.names))

    def __str__(self) -> str:
        return " x ".join(f"{name} {size}" for name, size in zip(self.names, self.shape, strict=True))

    @property
    def _flat(self) -> range | tuple[int, ...]:
        return self.order or range(self.world_size)

    def _size_and_step(self, axis: str) -> tuple[int, int]:
        if axis not in self.names:
            raise PlanError(f"This mesh has no axis {axis!r}. It has {', '.join(self.names)}.")
        index = self.names.index(axis)
        return self.shape[index], math.prod(self.shape[index + 1 :])
