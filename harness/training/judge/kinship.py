"""Which ranks are replicas of which. Wrappers and meshes say so, and the first step shows the rest."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

from harness.training.pieces import GRADIENT, WEIGHT, Key
from harness.training.snapshot import Snapshot

Notes = Mapping[int, Snapshot]


def merged(groups: Iterable[Iterable[int]]) -> list[list[int]]:
    """Groups that share a rank, joined. A rank on its own is left out."""
    found: list[set[int]] = []
    for group in map(set, dict.fromkeys(map(frozenset, groups))):
        apart = [other for other in found if not other & group]
        found = [*apart, group.union(*(other for other in found if other & group))]
    return sorted(sorted(group) for group in found if len(group) > 1)


def alike(values: Mapping[int, Hashable]) -> list[list[int]]:
    """The ranks that have each value, other than None."""
    groups = defaultdict(list)
    for rank, value in sorted(values.items()):
        if value is not None:
            groups[value].append(rank)
    return list(groups.values())


class Kinship:
    def __init__(self, notes: Notes, world_size: int) -> None:
        self._known = {rank: set(note.roles) for rank, note in notes.items()}
        links: dict[str, list[Iterable[int]]] = defaultdict(list)
        data: list[Iterable[int]] = [note.data_peers for note in notes.values()]
        for note in notes.values():
            for name, role in note.roles.items():
                if role.peers and not (role.adopted and note.passes_activations):  # which may be an expert
                    links[name].append(role.peers)
        for model in {role.model for note in notes.values() for role in note.roles.values()}:
            for twins in _twins(notes, model, world_size):
                first = notes[twins[0]]
                for name in _names(first, model):
                    links[name].append(twins)
                if model and not first.splits_layers and not _spans(first, model, twins):
                    data.append(twins)
        for name in {name for note in notes.values() for name in note.roles}:
            links[name] += alike({rank: _learning(note, [name]) for rank, note in notes.items()})
        self.holders = {name: merged(groups) for name, groups in links.items()}
        """For each parameter, the groups of ranks that hold it or its shards."""
        self.teams = merged(group for groups in self.holders.values() for group in groups)
        self.tensor_groups = merged(note.tensor_peers for note in notes.values())
        self.data_groups = merged(data)

    def covers(self, notes: Notes) -> bool:
        return all(note.roles.keys() <= self._known.get(rank, set()) for rank, note in notes.items())

    def are_tensor_peers(self, rank: int, other: int) -> bool:
        return any(rank in group and other in group for group in self.tensor_groups)


def _names(note: Snapshot, model: int) -> list[str]:
    return [name for name, role in note.roles.items() if role.model == model and not role.private]


def _spans(note: Snapshot, model: int, ranks: list[int]) -> bool:
    """Whether a mesh already says what these ranks are to each other."""
    return any(set(ranks) <= set(note.roles[name].peers or ()) for name in _names(note, model))


def _twins(notes: Notes, model: int, world_size: int) -> Iterator[list[int]]:
    """Ranks whose whole models are replicas, whether or not anything says so."""
    names = {rank: _names(note, model) for rank, note in notes.items()}
    places = {
        rank: tuple((name, mark.place) for name in names[rank] if (mark := note.marks.get(Key(WEIGHT, name))))
        for rank, note in notes.items()
    }
    for ranks in alike({rank: place or None for rank, place in places.items()}):
        apart = [rank for rank in ranks if not (notes[rank].passes_activations or notes[rank].splits_layers)]
        groups = alike({rank: _digests(notes[rank], WEIGHT, names[rank]) for rank in apart})
        groups += alike({rank: _gradients(notes[rank], names[rank]) for rank in ranks})
        if model:
            groups.append([rank for rank in apart if _has_a_share(notes[rank], world_size)])
        yield from merged(groups)


def _digests(note: Snapshot, kind: str, names: list[str]) -> Hashable:
    marks = [note.marks.get(Key(kind, name)) for name in names]
    return tuple(mark and (mark.place, mark.digest) for mark in marks)


def _gradients(note: Snapshot, names: list[str]) -> Hashable:
    marks = [note.marks.get(Key(GRADIENT, name)) for name in names]
    return _digests(note, GRADIENT, names) if any(mark and mark.norm > 0 for mark in marks) else None


def _learning(note: Snapshot, names: list[str]) -> Hashable:
    """Ranks that have the same weight, and the same gradient for it, did not come by both by chance."""
    gradients = _gradients(note, names)
    return gradients and (gradients, _digests(note, WEIGHT, names))


def _has_a_share(note: Snapshot, world_size: int) -> bool:
    return any(epoch.replicas == world_size for feed in note.feeds for epoch in feed.epochs)
