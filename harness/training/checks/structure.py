"""What a rank can tell of a sharded model before any training: placements, ties and the optimizer."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from harness._util.wording import brief, spans
from harness.mesh.plan import SHARD, TENSOR, MeshPlan
from harness.training.rank.parts import contents_of, plain_name, unwrapped
from harness.training.rank.shards import box_of, splits_of


def ties_of(model: torch.nn.Module) -> list[list[str]]:
    """The names of each parameter."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(plain_name(name))
    return list(names.values())


def fsdp1_units(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FullyShardedDataParallel)]


def planned_group(plan: MeshPlan, axis: str, rank: int) -> list[int]:
    if axis not in plan.names:
        return [rank]
    index = 0
    for name, size, position in zip(plan.names, plan.shape, plan.coordinate(rank), strict=True):
        index = index if name == axis else index * size + position
    return plan.group(axis, index)


def show_group(ranks: list[int]) -> str:
    if ranks != sorted(ranks) or "..." in (text := spans(ranks)):
        return brief(ranks)
    return f"[{text}]"


def tie_problems(before: list[list[str]], model: torch.nn.Module) -> Iterator[str]:
    after = {part.name for part in contents_of(model).parts}  # each under one name, even if FSDP1 hides it
    for names in before:
        if not (held := [name for name in names if name in after]):
            yield f"The parameter {names[0]} is gone from the model after sharding."
        elif len(held) > 1:
            yield (
                f"{held[0]} and {held[1]} were one tied weight, and are two after sharding. "
                "Tie them before sharding, and keep both in one FSDP unit."
            )


def optimizer_problems(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[str]:
    live = {id(parameter) for parameter in model.parameters()}
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if stale := sum(id(parameter) not in live for parameter in held):
        yield (
            f"The optimizer holds stale parameters: {stale} of its {len(held)} are no longer in the model, "
            "so its steps would not train it. Make the optimizer after sharding."
        )


def placement_problems(model: torch.nn.Module, plan: MeshPlan, unsharded: Collection[str]) -> Iterator[str]:
    """Every parameter must be split over the plan's shard group, and some over its tensor group."""
    rank = dist.get_rank()
    shard, tensor = (planned_group(plan, axis, rank) for axis in (SHARD, TENSOR))
    wanted = f"The plan ({plan}) puts rank {rank} in the shard group {show_group(shard)}"
    if units := fsdp1_units(model):
        for unit in units:
            found = dist.get_process_group_ranks(unit.process_group)
            if found != shard and unit.sharding_strategy.name != "NO_SHARD":
                yield f"FSDP1 splits parameters over the ranks {show_group(found)}. {wanted}."
        return
    uses_tp = False
    for name, parameter in unwrapped(model).named_parameters():
        name, groups = plain_name(name), _split_groups(parameter)
        uses_tp |= tensor in groups
        if strange := [group for group in groups if group not in (shard, tensor)]:
            yield f"{name} is split over the ranks {show_group(strange[0])}. {wanted}."
        elif len(shard) > 1 and shard not in groups:
            if not any(fnmatchcase(name, pattern) for pattern in unsharded):
                yield f"{name} is not sharded. {wanted}. If it should stay whole, name it in `unsharded`."
        elif isinstance(parameter, DTensor):
            held, due = tuple(parameter.to_local().shape), tuple(b - a for a, b in box_of(parameter))
            if held != due:
                yield f"Rank {rank} holds {held} of {name}, but its placements give it {due}."
    if len(tensor) > 1 and not uses_tp:
        yield f"No parameter is split over the plan's tensor group {show_group(tensor)}: TP was not applied."


def _split_groups(parameter: Any) -> list[list[int]]:
    groups = []
    for axis, _ in splits_of(parameter):
        mesh = parameter.device_mesh
        line = [slice(None) if other == axis else at for other, at in enumerate(mesh.get_coordinate())]
        groups.append(mesh.mesh[tuple(line)].tolist())
    return [group for group in groups if len(group) > 1]
