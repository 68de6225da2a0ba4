"""Sorts ranks into groups."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

Ranks = tuple[int, ...]


def merged(groups: Iterable[Iterable[int]]) -> list[Ranks]:
    """Groups that share a rank, joined. A rank on its own is left out."""
    found: list[frozenset[int]] = []
    for group in dict.fromkeys(map(frozenset, groups)):
        apart = [other for other in found if not other & group]
        found = [*apart, group.union(*(other for other in found if other & group))]
    return sorted(tuple(sorted(group)) for group in found if len(group) > 1)


def alike(values: Mapping[int, Hashable]) -> list[Ranks]:
    """The ranks that have each value, other than None."""
    groups = defaultdict(list)
    for rank in sorted(values):
        if values[rank] is not None:
            groups[values[rank]].append(rank)
    return list(map(tuple, groups.values()))


def group_of(rank: int, groups: Iterable[Ranks]) -> Ranks:
    return next((group for group in groups if rank in group), (rank,))
