"""Small phrases that reports share."""

import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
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
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {spans(ranks)}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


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


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 4000 else "a huge number"  # repr() would raise


_BRIEF = _Brief()
_BRIEF.maxlist = _BRIEF.maxtuple = 8
_BRIEF.maxlevel = 3
_BRIEF.maxstring = 80


def brief(value: object) -> str:
    """A user's value, short and with control characters escaped."""
    return _BRIEF.repr(value)


def listed(items: Sequence[object], last: str = "and", limit: int = 12) -> str:
    """'a, b and c', cut short past the limit."""
    words = [str(item) for item in items[:limit]]
    if len(items) > limit:
        words.append(f"{len(items) - limit} more")
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} {last} {words[-1]}"


def in_units(size: int) -> str:
    """As torch's own messages write a size."""
    units = "bytes", "KiB", "MiB", "GiB"
    power = min(max(size.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:.{2 if power else 0}f} {units[power]}"
