"""Keeps a report within a screen, however many ranks there are."""

import re
from collections import defaultdict
from collections.abc import Mapping

from harness._util.wording import fold, name_ranks, rank_table

_MOST_LINES, _MOST_ROWS, _MOST_LINES_OF_A_ROW, _MOST_SIDES = 40, 8, 10, 4
_RANKS_AND_COUNTS = re.compile(r"\[[^\]]*\]|ranks? (\d|[ ,.()-]|by \d|in all)+|#\d+")


def short_table(lines_by_rank: Mapping[int, list[str]]) -> str:
    """If it is too long, one row stands for all that differ only in their groups. The rarest are kept."""
    rows = fold(lines_by_rank, key=tuple)
    if len(rows) <= _MOST_ROWS and sum(len(lines) for _, lines in rows) <= _MOST_LINES:
        return rank_table(lines_by_rank)
    kinds = defaultdict(list)
    for row in rows:
        kinds[tuple(_RANKS_AND_COUNTS.sub("", line) for line in row[1][:_MOST_LINES_OF_A_ROW])].append(row)
    shown, left_out, room = dict[int, list[str]](), [], _MOST_LINES
    for (ranks, lines), *alike in sorted(kinds.values(), key=lambda rows: sum(len(row[0]) for row in rows)):
        others = [rank for row in alike for rank in row[0]]
        if len(lines) > _MOST_LINES_OF_A_ROW:
            lines = [*lines[:_MOST_LINES_OF_A_ROW], "..."]
        if others:
            lines = [*lines, f"Likewise, in their own groups: {name_ranks(others)}"]
        if (room := room - len(lines)) >= 0:
            shown |= dict.fromkeys(ranks, lines)
        else:
            left_out += ranks + others
    table = rank_table(shown)
    return f"{table}\n  Not shown: {name_ranks(left_out)}" if left_out else table


def sides_of(by_rank: Mapping[int, str]) -> str:
    """`ranks 0, 1 did this; rank 2 did that`."""
    sides = [f"{name_ranks(ranks)} {what}" for ranks, what in fold(by_rank)]
    return "; ".join([*sides[:_MOST_SIDES], "and so on"] if len(sides) > _MOST_SIDES else sides)
