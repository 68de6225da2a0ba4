"""What all the ranks of a run hold at one update, put together. Records and checks both give these."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.training.keys import Key
from harness.training.pieces import Array, Piece, join


@dataclass
class Update:
    record: str
    """What to call its run. The one that a check is about needs no name."""
    tensors: dict[Key, Array] = field(default_factory=dict)
    pieces: dict[Key, dict[int, Piece]] = field(default_factory=dict)
    others: dict[Key, dict[Any, Array]] = field(default_factory=dict)
    """The whole tensor as it is with a rank's own piece, where that differs from a lower rank's."""
    unequal: dict[Key, list[int]] = field(default_factory=dict)
    """The replicas that kept only a checksum, where that differs."""
    lacking: dict[Key, set[int]] = field(default_factory=dict)
    """The ranks that should have a piece, if that is known, and have none."""
    facts: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By rank, what else it has noted."""
    settings: dict[str, dict[int, dict[str, Any]]] = field(default_factory=lambda: defaultdict(dict))
    """By parameter and rank, those of its group."""
    epsilons: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Of the coarsest dtype in which each gradient was computed."""
    non_smooth: set[str] = field(default_factory=set)
    is_first_of_step: bool = True
    may_lack: bool = False  # some of its optimizers, as the run was killed

    def add(self, key: Key, pieces: Mapping[int, Piece]) -> None:
        self.pieces[key], shape = dict(pieces), next(iter(pieces.values())).shape
        self.tensors[key] = join([piece for piece in pieces.values() if piece.shape == shape])
        first: dict[Any, Piece] = {}
        for rank, piece in pieces.items():
            twin = first.setdefault(piece.place, piece)
            if piece.shape != shape or not (twin is piece or twin.same_bits(piece.values)):
                alike = [other for other in pieces.values() if other.shape == piece.shape]
                self.others.setdefault(key, {})[rank] = join([piece, *alike])

    def on(self, rank: int | None, key: Key) -> Array:
        return self.others[key][rank] if rank in self.others.get(key, ()) else self.tensors[key]

    def of(self, kind: str) -> dict[Key, Array]:
        return {key: values for key, values in self.tensors.items() if key.is_of(kind)}

    def dtype(self, key: Key) -> str:
        return next(iter(self.pieces[key].values())).dtype

    def settings_beside(self, other: "Update") -> Iterator[tuple[str, int, dict[str, Any], dict[str, Any]]]:
        """Each pair of groups that a parameter is in, here and there, with that parameter and its rank."""
        ours, theirs, seen = self.settings, other.settings, set()
        for name in (name for name in ours if name in theirs):
            for rank in sorted({*ours[name], *theirs[name]}):
                a, b = (each.get(rank) or each[min(each)] for each in (ours[name], theirs[name]))
                if (id(a), id(b)) not in seen:
                    seen.add((id(a), id(b)))
                    yield name, rank, a, b

    @property
    def ranks(self) -> int:
        return len(self.facts)

    def total(self, name: str) -> int:
        return int(sum(facts.get(name, 0) for facts in self.facts.values()) % 2**64)

    def most(self, name: str) -> float:
        return float(max(facts.get(name, 0) for facts in self.facts.values()))
