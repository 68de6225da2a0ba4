"""A driven run as all of its ranks have noted it, in the forms that the rules and the comparison take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from harness.training.keys import NORM
from harness.training.layout import Layout
from harness.training.pieces import Pieces
from harness.training.rules.rule import Fault, TeamRule, TeamStep
from harness.training.snapshot import Snapshot
from harness.training.update import Update


class Noted(NamedTuple):
    """By one rank, at the start or after a step."""

    snapshot: Snapshot
    pieces: Pieces
    facts: dict[str, Any]
    elsewhere: set[str]
    """The parameters whose gradient or optimizer state FSDP1 or ZeRO has given wholly to other ranks."""


def put_together(name: str, by_rank: Sequence[Pieces]) -> Update:
    update = Update(name)
    for key in dict.fromkeys(key for pieces in by_rank for key in pieces):
        update.add(key, {rank: pieces[key] for rank, pieces in enumerate(by_rank) if key in pieces})
    return update


class Captured:
    """Steps are counted from the start of training, even if this run began at a checkpoint."""

    def __init__(self, by_rank: Sequence[Sequence[Noted]]) -> None:
        self.start = by_rank[0][0].snapshot.step
        self._noted = dict(enumerate(zip(*by_rank, strict=False), self.start))
        self.end = max(self._noted)

    def after(self, step: int, name: str = "") -> Update:
        noted = dict(enumerate(self._noted[step]))
        update = put_together(name, [each.pieces for each in noted.values()])
        update.facts = {rank: each.facts for rank, each in noted.items()}
        for key, pieces in update.pieces.items():
            if key == NORM:  # a rank need not tell
                continue
            update.lacking[key] = {
                rank for rank in noted.keys() - pieces if key.name not in noted[rank].elsewhere
            }
        return update

    def fault(self, step: int, *rules: type[TeamRule], exact: bool) -> Fault | None:
        """Unless `exact`, tensor-parallel ranks may round what they each work out in their own way."""
        snapshots, layout = {rank: each.snapshot for rank, each in enumerate(self._noted[step])}, Layout()
        layout.learn(snapshots)
        taken = TeamStep(snapshots, layout, exact, gradients_are_final=True)
        return next((fault for rule in rules for fault in rule().step(taken)), None)
