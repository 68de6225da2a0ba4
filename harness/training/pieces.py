"""What one rank holds of a tensor, under a name that no wrapper or sharding changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.training.keys import Key

Array = NDArray[Any]
Box = tuple[tuple[int, int], ...]


class Piece(NamedTuple):
    values: Array
    dtype: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    box: Box
    """Where the values start and stop along each of its axes, or along the one axis of it flattened."""
    term: tuple[int, ...] = ()
    """Which term the values are, if the tensor is a sum over ranks that has been put off."""
    block: Box = ()
    """The part that TP gave this rank, if FSDP1 then flattened it. `box` counts within it."""

    @property
    def place(self) -> tuple[Any, ...]:
        """The same on ranks that hold the same part."""
        return self[2:]

    def within(self, whole: Array) -> Array:
        """This piece's part of a whole tensor."""
        block = _cut(whole, self.block)
        return _cut(block if len(self.box) == block.ndim else block.reshape(-1), self.box)

    def write_into(self, whole: Array) -> None:
        if self.block:  # flattening a block may copy it
            _cut(whole, self.block).flat[slice(*self.box[0])] = self.values
        else:
            self.within(whole)[...] = self.values

    def same_bits(self, values: Array) -> bool:
        return self.values.shape == values.shape and self.values.tobytes() == values.tobytes()


Pieces = dict[Key, Piece]


def _cut(array: Array, box: Box) -> Array:
    slices: Any = (*(slice(*span) for span in box), ...)
    return np.asarray(array[slices])


def join(pieces: Sequence[Piece]) -> Array:
    """The whole tensor. Where replicas differ, the first stands."""
    terms: dict[tuple[int, ...], Array] = {}
    for piece in reversed(pieces):
        if piece.term not in terms:
            terms[piece.term] = np.zeros(piece.shape, piece.values.dtype)
        piece.write_into(terms[piece.term])
    first, *rest = terms.values()
    return np.asarray(sum(rest, first))
