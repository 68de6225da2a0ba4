"""What a rank has noted of a driven run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.training.pieces import Pieces, join


@dataclass
class State:
    tensors: Pieces
    values: dict[str, Any]
    """The optimizer's settings, the scheduler's state and the modules' extra state, named in prose."""
    steps_done: int
    rng: dict[str, Any]


@dataclass
class CapturedStep:
    loss: float
    gradients: Pieces
    norm: float | None = None
    clipped: Pieces = field(default_factory=dict)
    after: State = field(default_factory=lambda: State({}, {}, 0, {}))


@dataclass
class Captured:
    built: Pieces
    """The model before the subject saw it."""
    start: State
    held_elsewhere: set[str]
    """The parameters whose gradient or optimizer state FSDP1 or ZeRO has given wholly to other ranks."""
    steps: list[CapturedStep] = field(default_factory=list)

    @property
    def states(self) -> list[State]:
        return [self.start, *(step.after for step in self.steps)]

    def _all_pieces(self) -> Iterator[Pieces]:
        yield self.start.tensors
        for step in self.steps:
            yield from (step.gradients, step.clipped, step.after.tensors)


def settled(records: Sequence[Captured]) -> list[Captured]:
    """Finish the sums that ranks have put off, and give them empty pieces of what is held elsewhere."""
    for by_rank in zip(*(record._all_pieces() for record in records), strict=False):
        for key in dict.fromkeys(key for pieces in by_rank for key in pieces):
            held = [pieces[key] for pieces in by_rank if key in pieces]
            for record, pieces in zip(records, by_rank, strict=True):
                if key not in pieces and key.name in record.held_elsewhere:
                    pieces[key] = held[0]._replace(values=held[0].values.reshape(-1)[:0], box=((0, 0),))
                elif (piece := pieces.get(key)) and piece.term:
                    pieces[key] = piece._replace(values=piece.within(join(held)), term=())
    return list(records)
