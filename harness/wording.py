"""Small phrases that reports share."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import groupby, pairwise
from typing import TypeVar

_Value = TypeVar("_Value")
_MOST_SPANS = 8


def spans(numbers: Iterable[int]) -> str:
    """`0-3, 5, 6` for 0, 1, 2, 3, 5 and 6. A long list is `0-504 by 8`, or loses its middle."""
    ordered = sorted(numbers)
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    if len(parts) > _MOST_SPANS:
        if len({after - before for before, after in pairwise(ordered)}) == 1:
            return f"{ordered[0]}-{ordered[-1]} by {ordered[1] - ordered[0]}"
        return f"{', '.join(parts[:3])} ... {parts[-1]} ({len(ordered)} in all)"
    return ", ".join(parts)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0-3`."""
    ranks = list(ranks)
    return f"rank{'s' * (len(ranks) != 1)} {spans(ranks)}"


def fold(
    by_rank: Mapping[int, _Value], key: Callable[[_Value], Hashable] = repr
) -> list[tuple[list[int], _Value]]:
    """Ranks with equal values, together, in order of first appearance."""
    folded: dict[Hashable, tuple[list[int], _Value]] = {}
    for rank, value in by_rank.items():
        folded.setdefault(key(value), ([], value))[0].append(rank)
    return list(folded.values())


def rank_table(lines_by_rank: Mapping[int, list[str]]) -> str:
    """Each rank's lines beside its name, with identical ranks folded."""
    rows = [(name_ranks(ranks), lines) for ranks, lines in fold(lines_by_rank)]
    width = min(24, max((len(name) for name, _ in rows), default=0))
    return "\n".join(
        f"  {name if position == 0 else '':<{width}}  {line}".rstrip()
        for name, lines in rows
        for position, line in enumerate(lines)
    )
