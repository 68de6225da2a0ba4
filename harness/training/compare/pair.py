"""The one comparison: whether a tensor of one run is that of another, within what its caller allows."""

from collections.abc import Callable

import numpy as np

from harness._util.wording import name_ranks
from harness.training.compare.measure import distance, largest, length
from harness.training.keys import Key
from harness.training.pieces import Array
from harness.training.update import Update


class Pair:
    """The `first` is taken to be right. `measure` makes one number of the distances within a tensor."""

    def __init__(self, first: Update, second: Update, measure: Callable[[Array], float] = largest) -> None:
        self.first, self.second, self._measure = first, second, measure

    def keys(self, *kinds: str) -> list[Key]:
        """Those that either has."""
        return [key for kind in kinds for key in self.first.of(kind) | self.second.of(kind)]

    def shared(self, kind: str) -> list[Key]:
        return [key for key in self.first.of(kind) if key in self.second.tensors]

    def sides(self, key: Key) -> list[tuple[Array, Array]]:
        """The two tensors, and again for each rank that has values of its own."""
        ranks = {*self.first.others.get(key, ()), *self.second.others.get(key, ())}
        return [(self.first.on(rank, key), self.second.on(rank, key)) for rank in [None, *sorted(ranks)]]

    def gap(self, key: Key) -> float:
        return max(self._measure(distance(b, a)) for a, b in self.sides(key))

    def difference(self, key: Key, allowed: float) -> str | None:
        return self.missing(key) or self.misshapen(key) or self.beyond(key, allowed)

    def missing(self, key: Key) -> str | None:
        first, second = self.first, self.second
        if key not in first.tensors:
            return f"{key} exists on {name_ranks(second.pieces[key])}, but {first.record} has none."
        lacking = second.lacking.get(key, set()) - first.lacking.get(key, set())
        if ranks := lacking if key in second.tensors else set(second.facts):
            return f"{key} is missing on {name_ranks(ranks)}, but {first.record} has it."
        return None

    def misshapen(self, key: Key) -> str | None:
        for a, b in self.sides(key):
            if a.shape != b.shape:
                return f"{key} has the shape {b.shape}, but {a.shape} in {self.first.record}."
        return None

    def beyond(self, key: Key, allowed: float) -> str | None:
        return self.fact(key, allowed) if self.gap(key) > allowed else None

    def ranks_beyond(self, key: Key, allowed: float) -> list[int]:
        """Those whose pieces have more than their share of it."""
        pieces = self.second.pieces[key]
        share = allowed / self._measure(np.ones(len({piece.place for piece in pieces.values()})))
        gaps = {
            rank: self._measure(piece.within(distance(self.second.on(rank, key), self.first.on(rank, key))))
            for rank, piece in pieces.items()
        }
        return [rank for rank, gap in gaps.items() if gap > share] or list(gaps)

    def fact(self, key: Key, allowed: float) -> str:
        first, second, ranks = self.first, self.second, self.ranks_beyond(key, allowed)
        rounding = f" (rounding explains {allowed:.2g})" if allowed else ""
        a, b = first.on(ranks[0], key), second.on(ranks[0], key)
        if not a.ndim:
            where = "" if second.pieces[key][ranks[0]].term else f" on rank {ranks[0]}"
            return f"{key} is {b.item():.7g}{where}, but {a.item():.7g} in {first.record}{rounding}."
        what = f"{key} differs from {first.record} on {name_ranks(ranks)}"
        if self._measure is largest:
            return f"{what}, by up to {self.gap(key):.3g}{rounding}."
        norms = f"It has norm {length(a):.6g} in {first.record} and {length(b):.6g} in {second.record}."
        return f"{what}, by {self.gap(key):.3g}{rounding}. {norms}"
