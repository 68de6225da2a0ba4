"""One optimizer step on one rank: what takes part in it, and what is wrong that this rank alone can see."""

from collections.abc import Iterator

import torch
from torch import nn

from harness.training.rank import taps
from harness.training.rank.layout import Part, layout_of
from harness.training.rank.models import Models, held_by
from harness.training.snapshot import Fault, Role


class Step:
    def __init__(
        self, optimizer: torch.optim.Optimizer, lane: int, trained: list[nn.Module], models: Models
    ) -> None:
        self.optimizer = optimizer
        self.layouts = {models.number(model): layout_of(model, models.prefix(model)) for model in trained}
        parts = {part.name: (number, part) for number, each in self.layouts.items() for part in each.parts}
        self._holds = set(map(id, held := held_by(optimizer)))
        in_models = {id(part.holder) for _, part in parts.values()}
        self._loose = [parameter for parameter in held if id(parameter) not in in_models]
        # Those in no module, such as a bare temperature or master weights.
        prefix = "" if lane == 1 else f"optimizer{lane}."
        loose = [Part(f"{prefix}parameter{index}", each) for index, each in enumerate(self._loose, 1)]
        self._parts = [*parts.values(), *((0, part) for part in loose)]
        self.parts = [part for _, part in self._parts]

    @property
    def held(self) -> list[Part]:
        return [part for part in self.parts if id(part.holder) in self._holds]

    @property
    def data_peers(self) -> tuple[int, ...]:
        return tuple(sorted({rank for layout in self.layouts.values() for rank in layout.data_peers}))

    @property
    def tensor_peers(self) -> tuple[int, ...]:
        return next((layout.tensor_peers for layout in self.layouts.values() if layout.tensor_peers), ())

    def roles(self) -> dict[str, Role]:
        claimed, partly_held = _claimed(), {n for n, part in self._parts if id(part.holder) in self._holds}
        return {
            part.name: Role(
                number,
                part.peers,
                id(part.holder) in self._holds,
                number in partly_held and _is_orphan(part, claimed),
                part.private,
                part.adopted,
            )
            for number, part in self._parts
        }

    def faults(self, called: list[nn.Module]) -> Iterator[Fault]:
        """`called` are the models whose backward pass has run since the last step."""
        if idle := [part for part in self.held if part.holder.requires_grad and part.holder.grad is None]:
            used = [part for model in called for part in layout_of(model).parts]
            claimed, live = _claimed(), {id(part.holder) for part in used}
            loose = set(map(id, self._loose))
            stale = {id(part.holder) for part in idle} - live
            if len(idle) < len(self.held):  # a part of a model may just have had no turn
                stale &= loose
            if stale and (orphans := [part.name for part in used if _is_orphan(part, claimed)]):
                yield Fault(
                    "live-parameters",
                    f"the optimizer holds stale parameters, so it does not train {_some(orphans)}",
                    "The optimizer was made before the model was sharded, moved, copied or changed. "
                    "Make it afterwards.",
                    facts=(
                        f"{len(stale)} of its {len(self._holds)} parameters are not in the model that ran, "
                        "and have no gradient.",
                    ),
                )
        if kept := [part.name for part in self.held if part.unreduced]:
            yield Fault(
                "reduced-gradients",
                f"FSDP has not reduced all of the gradient of {_some(kept)}",
                "The last backward pass before the step ran under set_requires_gradient_sync(False) or "
                "set_requires_all_reduce(False). It is the last microbatch that must sync.",
            )


def _claimed() -> set[int]:
    return {id(parameter) for optimizer in taps.optimizers for parameter in held_by(optimizer)}


def _is_orphan(part: Part, claimed: set[int]) -> bool:
    return part.holder.requires_grad and part.holder.grad is not None and id(part.holder) not in claimed


def _some(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
