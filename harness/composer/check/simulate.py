"""Plays single ranks of a world too large to start, on torch's fake backend."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from harness._torch import compat
from harness._util.wording import name_ranks
from harness.composer.check.mesh import mesh_problems, view_of
from harness.composer.subjects.protocol import Settings
from harness.composer.subjects.reference import shard
from harness.composer.subjects.toy import Toy
from harness.mesh.gradients import local
from harness.mesh.plan import MeshPlan
from harness.runtime.api import run
from harness.training.checks import structure
from harness.training.checks.own import Parallelize, build_meshes
from harness.training.rank.parts import plain_name

MAX_WORLD_SIZE = 16_384


@dataclass(frozen=True)
class SimulatedRank:
    coordinate: tuple[int, ...]
    groups: dict[str, list[int]]
    """The members of its group on each axis."""
    shards: dict[str, tuple[int, ...]]
    """The shape of its part of each parameter."""


@dataclass(frozen=True)
class Simulation:
    plan: MeshPlan
    ranks: dict[int, SimulatedRank]

    def __str__(self) -> str:
        return (
            f"Simulated {name_ranks(self.ranks)} of {self.plan.world_size} ({self.plan}): the mesh, "
            "its groups and the shard shapes are as planned. No collective ran, so no numbers were checked."
        )


def simulate(
    plan: MeshPlan,
    *,
    ranks: Iterable[int] | None = None,
    model: Callable[[], torch.nn.Module] | None = None,
    parallelize: Parallelize | None = None,
    unsharded: Collection[str] = (),
    **run_options: Any,
) -> Simulation:
    """Check the mesh, the groups and the shard shapes as some ranks of a world of up to 16,384.

    It checks no numbers. `ranks` defaults to the first, one in the middle, and the last. `model` is built
    on meta, so it may be of any size. It, `parallelize` and `unsharded` are as in
    `assert_trains_like_one_process`, and default to a toy transformer under FSDP2 and TP.
    """
    __tracebackhide__ = True
    size = plan.world_size
    if size > MAX_WORLD_SIZE:
        raise ValueError(f"A world of {size} ranks is past the limit of {MAX_WORLD_SIZE} for a simulation.")
    if (model is None) != (parallelize is None):
        raise TypeError("Pass both model and parallelize, or neither.")
    chosen = sorted({0, (size - 1) * 5 // 8, size - 1} if ranks is None else set(ranks))
    if not chosen:
        raise ValueError("ranks is empty, so there is nothing to simulate.")
    for rank in chosen:
        plan.coordinate(rank)  # refuses a rank outside the world

    def play(rank: int) -> SimulatedRank:
        dist.destroy_process_group()
        compat.join_fake_world(rank, size)
        meshes = build_meshes(plan, warm_up=False)
        with torch.device("meta"):
            built = model() if model else Toy(heads=size)
        ties = structure.ties_of(built)
        if parallelize:
            parallelize(built, meshes.whole)
        else:
            shard(built, meshes, Settings())
        whole, fsdp = (view_of(mesh, ask=False) for mesh in meshes)
        for problem in chain(
            mesh_problems(plan, rank, whole, fsdp),
            structure.placement_problems(built, plan, unsharded),
            structure.tie_problems(ties, built),
        ):
            raise AssertionError(f"Simulated as rank {rank} of {size}: {problem}")
        shards = {plain_name(name): tuple(local(value).shape) for name, value in built.named_parameters()}
        return SimulatedRank(whole.coordinate, whole.groups, shards)

    # A process for each, because DTensor's caches take two ranks' equal meshes for one.
    options: dict[str, Any] = run_options | {"world_size": 1, "backend": "gloo", "watch": False}
    played = {rank: run(play, rank, **options)[0] for rank in chosen}
    return Simulation(plan, played)
