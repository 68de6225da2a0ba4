"""A model's and an optimizer's tensors and settings, by key. The audit, records and checks all read these."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from harness._torch.training_wrappers import local_tensor
from harness.training.keys import GRADIENT, STATE, WEIGHT, Key, Settings
from harness.training.rank.parts import Part
from harness.training.rank.shards import Shard

Shards = dict[Key, Shard]

_NOT_SETTINGS = {"params", "param_names", "foreach", "fused"}  # the last two only choose a kernel


def weights(parts: Iterable[Part], kind: str = WEIGHT) -> Shards:
    return {Key(kind, part.name): part.cut(part.holder) for part in parts if not part.holder.is_meta}


def gradients(parts: Iterable[Part], kind: str = GRADIENT) -> Shards:
    return {
        Key(kind, part.name): part.cut(part.holder.grad) for part in parts if part.holder.grad is not None
    }


def optimizer_state(parts: Iterable[Part], optimizer: torch.optim.Optimizer) -> Shards:
    state = state_keeper(optimizer).state
    return {
        Key(f"{STATE}{entry}", part.name): part.cut(torch.as_tensor(value))
        for part in parts
        if isinstance(entries := state.get(part.holder), dict)
        for entry, value in entries.items()
        if isinstance(value, torch.Tensor | int | float)
    }


def held_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_keeper(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """ZeRO keeps this rank's share of the state in an optimizer of its own."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def settings(optimizer: torch.optim.Optimizer) -> Settings:
    return [
        {str(name): plain_value(value) for name, value in group.items() if name not in _NOT_SETTINGS}
        for group in optimizer.param_groups
    ]


def declared_settings(optimizer: torch.optim.Optimizer) -> Settings:
    """Without the notes that a program keeps in a group, such as a rank's own loss, if they can be told."""
    declared = getattr(optimizer, "defaults", None)  # a wrapper may skip Optimizer.__init__
    return [
        {name: value for name, value in group.items() if not declared or name in declared or name == "lr"}
        for group in settings(optimizer)
    ]


def plain_value(setting: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(setting, list | tuple):
        return [plain_value(item) for item in setting]
    if type(setting) in (bool, int, float, str, type(None)):
        return setting
    if hasattr(setting, "tolist") and getattr(setting, "ndim", 1) == 0:
        return plain_value(local_tensor(setting).tolist())
    return type(setting).__name__


def tensors_in(value: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, depth - 1)
    elif depth and isinstance(value, Mapping):
        yield from tensors_in([value[key] for key in sorted(value, key=str)], depth)
    elif depth and (dataclasses.is_dataclass(value) or isinstance(value, torch.distributions.Distribution)):
        yield from tensors_in(getattr(value, "__dict__", None), depth)


def epsilon_of(dtypes: Iterable[torch.dtype]) -> float:
    """Of the coarsest."""
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)
