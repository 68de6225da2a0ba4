"""Finds the models that an optimizer trains. Nothing here keeps a model or an optimizer alive."""

import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import nn

from harness._util import heap
from harness.training.rank.layout import unwrapped


def held_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _owned(module: nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


class Models:
    def __init__(self) -> None:
        self._numbers: dict[int, tuple[weakref.ref[nn.Module], int]] = {}
        self._next = itertools.count(1)

    def number(self, model: nn.Module) -> int:
        """From 1, in the order in which they are first trained."""
        core = unwrapped(model)
        known = self._numbers.get(id(core))
        if known is None or known[0]() is not core:
            self._numbers = {key: pair for key, pair in self._numbers.items() if pair[0]() is not None}
            known = self._numbers[id(core)] = weakref.ref(core), next(self._next)
        return known[1]

    def prefix(self, model: nn.Module) -> str:
        return "" if (number := self.number(model)) == 1 else f"model{number}."


def trained_by(held: list[torch.Tensor], called: list[nn.Module]) -> list[nn.Module]:
    """The models that own these parameters, given those that the program has called."""
    wanted = set(map(id, held))
    owners = _outermost([module for module in called if _owned(module) & wanted])
    if len(owners) == 1 and wanted <= _owned(owners[0]):
        return owners
    # The program calls the model's parts, or calls it in compiled code.
    everything = [*_all_modules(), *owners]
    pool = [(module, owned) for module in everything if (owned := _owned(module)) & wanted]
    wanted &= {each for _, owned in pool for each in owned}
    wanted = wanted.union(*map(_owned, owners))
    if whole := [(module, owned) for module, owned in pool if wanted <= owned]:
        smallest = min(whole, key=lambda pair: (len(pair[1]), _size(pair[0])))[0]
        smallest = next((module for module in owners if wanted <= _owned(module)), smallest)
        return [max((each for each, _ in whole if unwrapped(each) is unwrapped(smallest)), key=_size)]
    order = {id(parameter): position for position, parameter in enumerate(held)}
    rest = [module for module, owned in pool if not any(owned & _owned(owner) for owner in owners)]
    found = sorted(
        owners + _outermost(rest),
        key=lambda module: min(order.get(each, len(held)) for each in _owned(module)),
    )
    return found or _outermost([module for module in called if _owned(module)])  # it has master copies


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _all_modules() -> list[nn.Module]:
    return [each for each in heap.instances(nn.Module) if "_modules" in vars(each)]


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    distinct = {id(module): module for module in modules}
    inner = {id(each) for module in distinct.values() for each in module.modules() if each is not module}
    return [module for key, module in distinct.items() if key not in inner]
