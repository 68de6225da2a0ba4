"""The one comparison: whether a tensor of one run is that of another, within what its caller allows."""

from collections.abc import Callable, Iterable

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
            return f"{key} exists{self._on(second.pieces[key])}, but {first.record} has none."
        if key in second.tensors:
            ranks = second.lacking.get(key, set()) - first.lacking.get(key, set())
        else:
            ranks = set(first.pieces[key] if first.ranks == second.ranks else second.facts)
        return f"{key} is missing{self._on(ranks)}, but {first.record} has it." if ranks else None

    def misshapen(self, key: Key) -> str | None:
        for a, b in self.sides(key):
            if a.shape != b.shape:
                ranks = [rank for rank, piece in self.second.pieces[key].items() if piece.shape == b.shape]
                return (
                    f"{key} has the shape {b.shape}{self._on(ranks)}, but {a.shape} in {self.first.record}."
                )
        return None

    def beyond(self, key: Key, allowed: float) -> str | None:
        return self.fact(key, allowed) if self.gap(key) > allowed else None

    def ranks_beyond(self, key: Key, allowed: float) -> list[int]:
        """Those of the second whose pieces have more than their share of it."""
        pieces = self.second.pieces[key]
        share = allowed / self._measure(np.ones(len({piece.place for piece in pieces.values()})))
        return [
            rank
            for rank, piece in pieces.items()
            if self._measure(piece.within(distance(self.second.on(rank, key), self.first.on(rank, key))))
            > share
        ]

    def fact(self, key: Key, allowed: float) -> str:
        first, second, ranks = self.first, self.second, self.ranks_beyond(key, allowed)
        if (
            not ranks
            and key in first.others
            and (back := Pair(second, first, self._measure)).ranks_beyond(key, allowed)
        ):
            return back.fact(key, allowed)  # it is on a rank that only the first has
        ranks, rounding = (
            ranks or list(second.pieces[key]),
            f" (rounding explains {allowed:.2g})" if allowed else "",
        )
        a, b = first.on(ranks[0], key), second.on(ranks[0], key)
        if not a.ndim:
            alike = [rank for rank in ranks if not distance(second.on(rank, key), b)]
            where = "" if second.pieces[key][ranks[0]].term else self._on(alike)
            digits = "" if a.dtype.kind != "f" or f"{a:.7g}" == f"{b:.7g}" else ".7g"
            return (
                f"{key} is {b.item():{digits}}{where}, but {a.item():{digits}} in {first.record}{rounding}."
            )
        what = f"{key} differs from {first.record}{self._on(ranks)}"
        if self._measure is largest:
            return f"{what}, by up to {self.gap(key):.3g}{rounding}."
        norms = f"It has norm {length(a):.6g} in {first.record} and {length(b):.6g} in {second.record}."
        return f"{what}, by {self.gap(key):.3g}{rounding}. {norms}"

    def _on(self, ranks: Iterable[int]) -> str:
        return f" on {name_ranks(ranks)}" + (f" of {self.second.record}" if self.second.record else "")
