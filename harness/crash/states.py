"""Every moment at which a kill can land, and what the folder then holds.

A moment is a cut: how many of its changes each writer has made. It is possible if no change in it needs
one that is not.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from harness.crash.history import Change, Data, History, Node

MOST_CUTS = 100_000

Cut = tuple[int, ...]
FOLDER = "folder"


class Link(NamedTuple):
    target: str


Tree = dict[str, Data | Link | str]  # by path, with a folder before what it holds


class Loss(Enum):
    NOTHING = auto()
    DATA = auto()  # whatever no fsync of its file has covered
    NAMES = auto()  # that, and the changes of names that no fsync at all has followed, as on ext4


class Kill(NamedTuple):
    cut: Cut
    loss: Loss = Loss.NOTHING


def contains(cut: Cut, other: Cut) -> bool:
    return all(mine >= theirs for mine, theirs in zip(cut, other, strict=True))


class States:
    def __init__(self, history: History, power_loss: bool) -> None:
        self.history, self._losses = history, list(Loss) if power_loss else [Loss.NOTHING]
        self.changes = [each for each in history.changes if power_loss or each.event.kind != "sync"]
        by_actor = defaultdict(list)
        for change in self.changes:
            by_actor[change.actor].append(change)
        # Not by who came first, so that a kill has the same number in every run.
        self.writers = sorted(
            by_actor.values(), key=lambda own: (own[-1].rank or (), own[-1].actor.background)
        )
        self._places = {change: (w, n) for w, own in enumerate(self.writers) for n, change in enumerate(own)}
        self.nothing: Cut = (0,) * len(self.writers)
        self.past: dict[Change, Cut] = {}  # the least cut that has it
        self._writes: dict[Any, list[tuple[Change, Any]]] = defaultdict(list)  # oldest first
        self._names: dict[Node, dict[str, None]] = defaultdict(dict)
        for change in self.changes:
            self.past[change] = self._past_of(change)
            self._index(change)
        steps = sorted({change.step for change in self.changes})
        self.between_saves = list(dict.fromkeys([self.nothing, *map(self.until, steps)]))
        self.is_complete = True

    def _index(self, change: Change) -> None:
        for made in *change.makes_too, change:
            for (parent, name), node in made.names.items():
                self._names[parent][name] = None
                self._writes[parent, name].append((change, node))
        for node, data in change.data.items():
            self._writes[node].append((change, data))
        for node, data in change.synced.items():
            self._writes[node, Loss.DATA].append((change, data))

    def _past_of(self, change: Change) -> Cut:
        own, position = self._places[change]
        needed = self.writers[own][position - 1 : position] if position else []
        for writer in self.writers:
            # We know nothing of what orders two jobs, or a launcher's script, so they keep their order.
            is_peer = change.rank and writer[-1].rank and change.rank.job == writer[-1].rank.job
            known = change.clock.get(writer[0].actor, 0) if is_peer else change.event.serial
            count = bisect_right(
                writer, min(known, change.event.serial - 1), key=lambda each: each.event.serial
            )
            needed += writer[count - 1 : count] if count else []
        cut = list(self.least_with(needed))
        cut[own] = position + 1
        return tuple(cut)

    def least_with(self, changes: Iterable[Change]) -> Cut:
        return tuple(map(max, zip(self.nothing, *(self.past[change] for change in changes), strict=True)))

    def until(self, step: int) -> Cut:
        return self.least_with(change for change in self.changes if change.step <= step)

    def has(self, cut: Cut, change: Change) -> bool:
        writer, position = self._places[change]
        return position < cut[writer]

    def last_in(self, cut: Cut) -> list[Change]:
        """The changes that nothing else in it follows."""
        ends = [own[count - 1] for own, count in zip(self.writers, cut, strict=True) if count]
        return [
            end for end in ends if not any(self.has(self.past[each], end) for each in ends if each is not end)
        ]

    def next_after(self, cut: Cut) -> Iterator[tuple[Change, Cut]]:
        for writer, (own, count) in enumerate(zip(self.writers, cut, strict=True)):
            later = (*cut[:writer], count + 1, *cut[writer + 1 :])
            if count < len(own) and contains(later, self.past[own[count]]):
                yield own[count], later

    def extremes(self) -> set[Cut]:
        """Each change as early as it can be, and as late. These show a missing wait, so they go first."""
        latest = {
            tuple(
                bisect_right(own, 0, key=lambda each: self.has(self.past[each], late)) for own in self.writers
            )
            for late in self.changes
        }
        return {*self.between_saves, *self.past.values(), *latest}

    def _cuts(self) -> set[Cut]:
        found, level = set[Cut](), {self.nothing}
        while level and len(found) < MOST_CUTS:
            found |= level
            level = {later for cut in level for _, later in self.next_after(cut)}
        self.is_complete = not level
        return found | self.extremes()

    def kills(self) -> list[Kill]:
        """One for each different folder between two saves, from the earliest."""

        def earliness(cut: Cut) -> tuple[object, ...]:
            # Which rank makes a folder that all of them ask for is a matter of timing.
            done = [count - made[count] for count, made in zip(cut, mkdirs, strict=True)]
            return sum(done), [-count for count in done], sum(cut), cut

        mkdirs = [[0] for _ in self.writers]
        for made, own in zip(mkdirs, self.writers, strict=True):
            for change in own:
                made.append(made[-1] + (change.event.kind == "mkdir"))
        kills: dict[object, Kill] = {}
        cuts = sorted(self._cuts(), key=earliness)
        for kill in (Kill(cut, loss) for loss in self._losses for cut in cuts):
            saves = sum(contains(kill.cut, each) for each in self.between_saves)
            kills.setdefault((saves, hash(frozenset(self.tree(kill).items()))), kill)
        return list(kills.values())

    def _latest(self, key: object, cut: Cut) -> tuple[Change | None, Any]:
        writes = reversed(self._writes.get(key, ()))
        return next((write for write in writes if self.has(cut, write[0])), (None, None))

    def walk(self, kill: Kill) -> Iterator[tuple[str, Data | Link | str, int]]:
        """Each path, what is there, and when that last changed."""
        cut = named = kill.cut
        if kill.loss is Loss.NAMES:
            named = self.least_with(c for c in self.changes if c.event.kind == "sync" and self.has(cut, c))

        def visit(path: str, node: Node, made: Change | None) -> Iterator[tuple[str, Data | Link | str, int]]:
            if node.is_folder:
                inside = {name: self._latest((node, name), named) for name in self._names.get(node, ())}
                yield path, FOLDER, _time(made, *(change for change, _ in inside.values()))
                for name, (change, child) in inside.items():
                    yield from visit(f"{path}/{name}", child, change) if child else ()
            elif node.target:
                yield path, Link(node.target), _time(made)
            else:
                change, data = self._latest(node if kill.loss is Loss.NOTHING else (node, Loss.DATA), cut)
                yield path, data or Data(), _time(change or made)

        made, root = self._latest((self.history.parent, self.history.folder.name), named)
        if root := root if made else self.history.first:
            yield from visit(str(self.history.folder), root, made)

    def tree(self, kill: Kill) -> Tree:
        return {path: entry for path, entry, _ in self.walk(kill)}


def _time(*changes: Change | None) -> int:
    return max((change.event.serial for change in changes if change), default=0)
