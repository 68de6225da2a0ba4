"""Compares the ranks' pieces with each other and with expected values, and words the differences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness._util.wording import name_ranks
from harness.mesh.plan import REPLICATE, SHARD, TENSOR, MeshPlan
from harness.training.compare.measure import distance, fit, size_of
from harness.training.keys import Key
from harness.training.pieces import Array, Box, Piece, Pieces, assemble


class Expected(NamedTuple):
    values: Array
    tolerance: float


def largest(gaps: Array) -> float:
    return float(gaps.max(initial=0))


def unequal_replicas(by_rank: Sequence[Pieces], plan: MeshPlan, across_tp: bool = False) -> Iterator[str]:
    """Ranks that hold the same part of a tensor must hold the same bits.

    TP's ranks each work out the gradient of what they do not split, so they may round differently.
    """
    columns = [
        0 if across_tp or TENSOR not in plan.names else plan.coordinate(rank)[-1]
        for rank in range(len(by_rank))
    ]
    for key in by_rank[0]:
        first: dict[tuple[int, Box, Box], tuple[int, Piece]] = {}
        pairs = []
        for rank, pieces in enumerate(by_rank):
            if piece := pieces.get(key):
                other, twin = first.setdefault((columns[rank], piece.block, piece.box), (rank, piece))
                if not piece.same_bits(twin.values):
                    pairs.append((rank, other, largest(distance(piece.values, twin.values))))
        if pairs:
            ranks, others, gaps = zip(*pairs, strict=True)
            yield (
                f"replicas of {key} differ by up to {max(gaps):.3g}: "
                f"{name_ranks(ranks)} against {name_ranks(set(others))}."
            )


def differences(
    by_rank: Sequence[Pieces],
    expected: Mapping[Key, Expected],
    other: str,
    factors: Mapping[str, float] | None = None,
) -> Iterator[str]:
    """How the pieces differ from what `other` has. A tolerance of 0 asks for the same values exactly."""
    for key, (whole, tolerance) in expected.items():
        if lacking := [rank for rank, pieces in enumerate(by_rank) if key not in pieces]:
            yield f"{key} is missing on {name_ranks(lacking)}, but {other} has it."
            continue
        held = [pieces[key] for pieces in by_rank]
        if misshapen := [rank for rank, piece in enumerate(held) if not _fits(piece, whole)]:
            piece = held[misshapen[0]]
            yield (
                f"{key} has the wrong shape on {name_ranks(misshapen)}: a piece of {piece.values.shape} in "
                f"a whole of {piece.shape}, where {other} has {whole.shape}."
            )
            continue
        gaps = [
            0
            if piece.same_bits(piece.within(whole))
            else largest(distance(piece.values, piece.within(whole)))
            for piece in held
        ]
        if ranks := [rank for rank, gap in enumerate(gaps) if gap > tolerance]:
            allowed = f" (rounding explains {tolerance:.2g})" if tolerance else ""
            found = assemble([{key: piece} for piece in held])[key]
            factor = plain_factor(found, expected[key], factors) if factors else ""
            amount = f"by up to {max(gaps):.3g}{allowed}"
            yield f"{key} differs from {other} on {name_ranks(ranks)}, {amount}.{factor}"
    for key in dict.fromkeys(key for pieces in by_rank for key in pieces if key not in expected):
        ranks = [rank for rank, pieces in enumerate(by_rank) if key in pieces]
        yield f"{key} exists on {name_ranks(ranks)}, but {other} has none."


def _fits(piece: Piece, whole: Array) -> bool:
    return piece.shape == whole.shape and piece.values.shape == piece.within(whole).shape


def exactly(by_rank: Sequence[Pieces]) -> dict[Key, Expected]:
    whole = assemble(by_rank)
    return {key: Expected(whole[key], 0) for key in {**by_rank[0], **whole}}


def likely_factors(plan: MeshPlan, microbatches: int) -> dict[str, float]:
    """The counts that a missing or doubled division would leave behind."""
    replicate, shard = plan.degree(REPLICATE) or 1, plan.degree(SHARD) or 1
    counts = {
        "the world size": plan.world_size,
        "the number of data-parallel ranks": replicate * shard,
        "the replicate degree": replicate,
        "the shard degree": shard,
        "the tensor degree": plan.degree(TENSOR) or 1,
        "the number of microbatches": microbatches,
    }
    if replicate * shard == plan.world_size:
        del counts["the number of data-parallel ranks"]
    factors: dict[str, float] = {name: count for name, count in counts.items() if count > 1}
    factors |= {f"the square root of {name}": math.sqrt(count) for name, count in factors.items()}
    return {"": 0} | factors | {f"one over {name}": 1 / factor for name, factor in factors.items()}


def plain_factor(found: Array, expected: Expected, factors: Mapping[str, float]) -> str:
    """A sentence, if `found` is a multiple of what was expected."""
    values, tolerance = expected
    if values.dtype.kind != "f" or size_of(values) <= tolerance or not np.isfinite(found).all():
        return ""

    def fits(factor: float) -> bool:
        return largest(distance(found, factor * values.astype(np.float64))) <= tolerance * max(1, factor)

    if fits(1):  # the replica that `found` was taken from is right
        return ""
    if (nearest_multiple := fit(found, values)) is None:
        return "" if found.any() else " It is all zeros."
    ratio = nearest_multiple.ratio
    nearest = min(factors.values(), key=lambda factor: abs(factor - ratio))
    if nearest and fits(nearest):
        names = " and ".join(name for name, factor in factors.items() if math.isclose(factor, nearest))
        return f" It is {nearest:.4g} times as large, which is {names}."
    return f" It is {ratio:.4g} times as large." if values.size > 1 and fits(ratio) else ""
