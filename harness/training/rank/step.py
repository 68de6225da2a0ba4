"""What takes part in one optimizer step on one rank."""

import weakref
from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch import nn

from harness._torch.training_graph import Rounding
from harness.training.rank.models import Model, Models
from harness.training.rank.parts import Part
from harness.training.rank.samples import Call
from harness.training.rank.shards import has_values
from harness.training.rank.tensors import held_by
from harness.training.rank.traffic import Traffic
from harness.training.ranksets import Ranks
from harness.training.snapshot import Role


@dataclass
class Work:
    """The forward and backward passes that lead up to a step. All optimizers of that step share them."""

    calls: list[Call] = field(default_factory=list)
    leaves: dict[int, Rounding] = field(default_factory=dict)  # by identity, with their backward pass's
    parameters: dict[int, weakref.ref[torch.Tensor]] = field(default_factory=dict)  # among the leaves
    roundings: list[Rounding] = field(default_factory=list)  # of each backward pass
    is_used: bool = False  # some optimizer has stepped on it

    def called(self) -> list[nn.Module]:
        return list({id(each): each for call in self.calls if (each := call.module()) is not None}.values())

    def reached(self) -> list[torch.Tensor]:
        return [each for reference in self.parameters.values() if (each := reference()) is not None]


class Step:
    """`held` are the optimizer's parts. `rest` are those that none has stepped, once for each `Work`."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        prefix: str,
        stepped: set[int] | None,
        work: Work,
        models: Models,
    ) -> None:
        """The first optimizer after a backward pass is told what all of them have `stepped` so far."""
        self.optimizer, self.work = optimizer, work
        holders, called = held_by(optimizer), work.called()
        reached = work.reached() if stepped is not None else []
        catalogue = models.catalogue(holders, reached, called)
        found = [pair for each in holders for pair in catalogue.parts.get(id(each), ())]
        loose = [each for each in holders if id(each) not in catalogue.parts]  # bare, or master copies
        self._models: dict[str, Model | None] = {part.name: model for model, part in found}
        self.claimed, self.has_loose = catalogue.claimed, bool(loose)
        self.held = [part for _, part in found]
        self.held += [Part(f"{prefix}parameter{index}", each) for index, each in enumerate(loose, 1)]
        self.trained = {model: catalogue.contents[model] for model, _ in found}
        self._ran = {model for model in catalogue.contents if any(each is model.module for each in called)}
        self._ran |= {pairs[0][0] for each in reached if (pairs := catalogue.parts.get(id(each)))}
        self.contents = self.trained | {
            model: each for model, each in catalogue.contents.items() if model in self._ran
        }
        self.rest: list[Part] = []
        if stepped is not None:
            taken = stepped | set(map(id, holders))
            for model, contents in self.contents.items():
                self.rest += (parts := [part for part in contents.parts if id(part.holder) not in taken])
                self._models |= {part.name: model for part in parts}
            bare = [each for each in reached if id(each) not in taken and id(each) not in catalogue.parts]
            self.rest += [
                Part(f"bare parameter {n} {list(each.shape)}", each) for n, each in enumerate(bare, 1)
            ]

    @property
    def data_peers(self) -> Ranks:
        return tuple(sorted({rank for each in self.contents.values() for rank in each.data_peers}))

    @property
    def tensor_peers(self) -> Ranks:
        return next((each.tensor_peers for each in self.contents.values() if each.tensor_peers), ())

    @property
    def join(self) -> object:
        return next((each.join for each in self.contents.values() if each.join), None)

    def trained_parts(self) -> list[Part]:
        """All of the models of which the optimizer holds some."""
        return [part for each in self.trained.values() for part in each.parts]

    def family(self) -> tuple[str, ...]:
        """By this it is paired with other ranks' optimizers, which may each hold a share of a model."""
        parts = self.trained_parts()
        held = {part.name for part in self.held}
        free = {
            part.name
            for part in parts
            if part.is_hollow or (part.holder.requires_grad and id(part.holder) not in self.claimed)
        }
        return tuple(
            dict.fromkeys(part.name for part in parts + self.held if part.name in held or part.name in free)
        )

    def masters(self) -> list[Part]:
        """Those whose gradients the program fills in from the model's own."""
        loose = [part for part in self.held if part.name not in self._models and not self.is_reached(part)]
        return [part for part in self.held if part.working is not None] + [
            part for part in loose if part.holder.grad is not None
        ]

    def buffers(self) -> dict[str, torch.Tensor]:
        """Those that a checkpoint holds."""
        return {
            name: buffer
            for each in self.contents.values()
            for name, buffer in each.buffers.items()
            if name not in each.caches and not buffer.is_meta and not nn.parameter.is_lazy(buffer)
        }

    def is_reached(self, part: Part) -> bool:
        return (part.leaf or id(part.holder)) in self.work.leaves

    def roles(self, traffic: Traffic, uncleared: Container[int], last_data_peers: Ranks) -> dict[str, Role]:
        spanned = {rank for part in self.held + self.rest for axis in part.axes for rank in axis.ranks}
        shares_an_optimizer = any(part.axes for part in self.held)
        roles = {}
        for part, held in [*((part, True) for part in self.held), *((part, False) for part in self.rest)]:
            model, holder, reached = self._models.get(part.name), part.holder, self.is_reached(part)
            may_be_split = part.private or traffic.may_split(part)
            assumed: Ranks = ()
            if not part.axes and not may_be_split:
                is_used = reached or not holder.requires_grad or holder.grad is not None
                if (is_used and model in self.trained) or (reached and shares_an_optimizer):
                    assumed = tuple(sorted(spanned.union(self.data_peers, self.tensor_peers)))
                elif reached and held and holder.numel() == 1:  # such as a temperature with its own optimizer
                    assumed = last_data_peers
            has_gradient = holder.requires_grad and holder.grad is not None
            roles[part.name] = Role(
                model=model.number if model else 0,
                axes=part.axes or traffic.axes_of([holder, holder.grad]),
                assumed=assumed,
                may_be_split=may_be_split,
                is_matrix=holder.ndim > 1,
                held=held,
                reached=reached,
                idle=held and holder.requires_grad and not (has_gradient or reached or model in self._ran),
                orphan=not held
                and has_gradient
                and not self._is_a_teacher(model)
                and has_values(holder.grad),
                claimed=not held and id(holder) in self.claimed,
                unreduced=held and part.unreduced,
                uncleared=reached and part.working is None and id(holder) in uncleared,
            )
        return roles

    def _is_a_teacher(self, model: Model | None) -> bool:
        """A teacher or a perceptual loss is in eval mode, though gradients may flow into it."""
        module = model.module if model else None
        return module is not None and model not in self.trained and not module.training
