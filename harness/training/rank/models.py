"""Finds and names the models that a rank trains. Nothing here keeps a model or an optimizer alive."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from harness._torch import training_taps as taps
from harness._torch.training_wrappers import is_built
from harness._util import heap
from harness.training.rank.partitions import find_masters
from harness.training.rank.parts import Contents, Part, contents_of, unwrapped
from harness.training.rank.tensors import held_by

_MOST_SEARCHES = 64  # of the heap, for a program that makes new parameters at every step


@dataclass(eq=False)
class Model:
    number: int
    prefix: str
    core: weakref.ref[nn.Module]
    wrapper: weakref.ref[nn.Module]

    @property
    def module(self) -> nn.Module | None:
        wrapper = self.wrapper()
        return self.core() if wrapper is None else wrapper


@dataclass
class Catalogue:
    """What the models hold just now. Optimizers that step one after another share it."""

    contents: dict[Model, Contents] = field(default_factory=dict)
    parts: dict[int, list[tuple[Model, Part]]] = field(default_factory=dict)  # by holder, and by leaf
    claimed: set[int] = field(default_factory=set)  # what any optimizer holds

    def add(self, model: Model, module: nn.Module) -> None:
        contents = self.contents[model] = _contents(module, model.prefix)
        contents.parts = [part for part in contents.parts if id(part.holder) not in self.parts]
        for part in contents.parts:
            for key in {id(part.holder), part.leaf} - {0}:
                self.parts.setdefault(key, []).append((model, part))


def _contents(module: nn.Module, prefix: str) -> Contents:
    find_masters(module, contents := contents_of(module, prefix))
    return contents


class Models:
    def __init__(self) -> None:
        self._models: dict[int, Model] = {}  # by the identity of the core
        self._count = self._searches = 0
        self._names: set[str] = set()
        self._searched = WeakIdKeyDictionary()
        self._catalogue: Catalogue | None = None

    def forget(self, *_: object) -> None:
        """The models may have changed."""
        self._catalogue = None

    def catalogue(
        self, held: list[torch.Tensor], leaves: Iterable[torch.Tensor], called: list[nn.Module]
    ) -> Catalogue:
        """With the models that own what an optimizer holds, and those that a backward pass has reached."""
        catalogue, is_new = self._catalogue or Catalogue(), self._catalogue is None
        if is_new:
            catalogue.claimed = {id(each) for optimizer in taps.optimizers for each in held_by(optimizer)}
            for module in sorted(called, key=_size):
                if model := self._known(module):
                    model.wrapper = weakref.ref(module)
            self._models = {key: model for key, model in self._models.items() if model.core() is not None}
            for model in self._models.values():
                if (known := model.module) is not None:
                    catalogue.add(model, known)
        self._catalogue = catalogue
        for tensors in held, leaves if is_new else ():
            if new := [each for each in tensors if id(each) not in catalogue.parts and self._is_new(each)]:
                for module in self._owners(new, called):
                    if not self._known(module):
                        catalogue.add(self._adopt(module), module)
        return catalogue

    def _is_new(self, tensor: torch.Tensor) -> bool:
        is_new, self._searched[tensor] = tensor not in self._searched, True
        return is_new

    def _known(self, module: nn.Module) -> Model | None:
        model = self._models.get(id(core := unwrapped(module)))
        return model if model and model.core() is core else None

    def _adopt(self, module: nn.Module) -> Model:
        """Names get a prefix only if an earlier model has one of them, so stages keep theirs."""
        self._count += 1
        names, core = {part.name for part in contents_of(module).parts}, unwrapped(module)
        prefix = f"model{self._count}." if names & self._names else ""
        self._names |= names
        self._models[id(core)] = Model(
            self._count, prefix, weakref.ref(core, self.forget), weakref.ref(module)
        )
        return self._models[id(core)]

    def _owners(self, tensors: list[torch.Tensor], called: list[nn.Module]) -> list[nn.Module]:
        wanted = set(map(id, tensors))
        owners = outermost(module for module in called if _owned(module) & wanted)
        if len(owners) == 1 and wanted <= _owned(owners[0]):
            return owners
        # The program calls the model's parts, or calls it in compiled code, or holds master copies.
        self._searches += 1
        others = heap.instances(nn.Module) if self._searches <= _MOST_SEARCHES else []
        pool = [(each, _owned(each)) for each in (*filter(is_built, others), *owners)]
        pool = [(module, owned) for module, owned in pool if owned & wanted]
        wanted = (wanted & set().union(*(owned for _, owned in pool))).union(*map(_owned, owners))
        if whole := [(module, owned) for module, owned in pool if wanted <= owned]:
            smallest = min(whole, key=lambda pair: (len(pair[1]), _size(pair[0])))[0]
            smallest = next((module for module in owners if wanted <= _owned(module)), smallest)
            return [max((each for each, _ in whole if unwrapped(each) is unwrapped(smallest)), key=_size)]
        order, taken = {id(each): n for n, each in enumerate(tensors)}, set().union(*map(_owned, owners))
        found = owners + outermost(module for module, owned in pool if not owned & taken)
        found.sort(key=lambda module: min(order.get(each, len(order)) for each in _owned(module)))
        return found or outermost(module for module in called if _owned(module))


def _owned(module: nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    distinct = {id(module): module for module in modules}
    inner = {id(each) for module in distinct.values() for each in module.modules() if each is not module}
    return [module for key, module in distinct.items() if key not in inner]
