"""The mesh that a subject builds must be the plan's, by its own account and by real collectives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from harness._util.wording import brief
from harness.mesh.build import device
from harness.mesh.plan import TENSOR, MeshPlan
from harness.training.checks.drive import launch
from harness.training.checks.structure import planned_group, show_group
from harness.training.checks.subject import Subject


@dataclass(frozen=True)
class View:
    """A mesh as one rank sees it."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: list[Any]
    coordinate: tuple[int, ...]
    groups: dict[str, list[int]]


def view_of(mesh: DeviceMesh, ask: bool = True) -> View:
    """With `ask`, the members of each group are those that answer a collective on it."""
    names = tuple(mesh.mesh_dim_names or ())
    members = _who_answers if ask else dist.get_process_group_ranks
    groups = {name: members(mesh.get_group(name)) for name in names}
    return View(names, tuple(mesh.shape), mesh.mesh.tolist(), tuple(mesh.get_coordinate() or ()), groups)


def _who_answers(group: dist.ProcessGroup) -> list[int]:
    answers = [torch.tensor([-1], device=device()) for _ in range(group.size())]
    dist.all_gather(answers, torch.tensor([dist.get_rank()], device=device()), group=group)
    return [int(answer) for answer in answers]


def observe(subject: Subject, plan: MeshPlan, **options: Any) -> list[tuple[View, View]]:
    """Each rank's view of the whole mesh and of FSDP's part of it."""
    __tracebackhide__ = True
    return launch(subject, plan, lambda: tuple(map(view_of, subject.meshes(plan))), **options)


def check_mesh(subject: Subject, plan: MeshPlan, **options: Any) -> None:
    __tracebackhide__ = True
    for rank, (whole, fsdp) in enumerate(observe(subject, plan, **options)):
        if problem := next(mesh_problems(plan, rank, whole, fsdp), None):
            raise AssertionError(problem)


def mesh_problems(plan: MeshPlan, rank: int, whole: View, fsdp: View) -> Iterator[str]:
    if (whole.names, whole.shape) != (plan.names, plan.shape):
        built = MeshPlan(whole.names, whole.shape)
        flat = "a flat mesh, " if len(whole.shape) == 1 < len(plan.shape) else ""
        yield f"Asked for {plan}, but got {flat}{built}."
    if whole.ranks != plan.ranks:
        yield f"Asked for the grid {brief(plan.ranks)}, but got {brief(whole.ranks)}."
    if whole.coordinate != plan.coordinate(rank):
        yield f"Rank {rank} is at {whole.coordinate}, but the plan puts it at {plan.coordinate(rank)}."
    grid = torch.tensor(plan.ranks)
    part = (grid[..., plan.coordinate(rank)[-1]] if TENSOR in plan.names else grid).tolist()
    names = tuple(name for name in plan.names if name != TENSOR)
    if (fsdp.names, fsdp.ranks) != (names, part):
        yield f"On rank {rank}, FSDP is given {fsdp.names} {brief(fsdp.ranks)}, not {names} {brief(part)}."
    for axis, members in [*whole.groups.items(), *fsdp.groups.items()]:
        if members != (due := sorted(planned_group(plan, axis, rank))):
            yield f"On rank {rank}, {axis} joins the ranks {show_group(members)}, not {show_group(due)}."
