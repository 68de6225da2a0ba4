"""The rules on what the ranks read."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations

from harness._util.wording import name_ranks
from harness.training.judge.kinship import Kinship, Notes, alike
from harness.training.snapshot import Epoch, Fault, Snapshot

# Ranks that sample at random share rows now and then, so the evidence has to add up over steps in a row.
_ALL_SHARED, _HALF_SHARED, _ENOUGH = 3, 2, 6
_MOST_REMEMBERED = 65_536  # rows of one epoch, over all ranks

_SHARE_OUT = (
    "Give each rank its own share of the data, with a DistributedSampler or a seed that depends on the rank."
)


def _rows(note: Snapshot) -> list[int]:
    return [row for feed in note.feeds for row in feed.rows]


def _is_constant(now: set[tuple[int, ...]], before: set[tuple[int, ...]]) -> bool:
    """Positions are cut to the batch's length, so a longer call starts with a shorter one."""
    longest = max(now | before, key=len)
    return all(rows == longest[: len(rows)] for rows in now | before)


def _call_site(note: Snapshot) -> tuple[tuple[str, tuple[tuple[str, int, str], ...]], ...]:
    return (("input", note.feeds[0].site),) if note.feeds else ()


@dataclass
class _Streak:
    fault: Fault
    from_the_start: bool
    evidence: int = 0


@dataclass
class _Window:
    """The rows that some data-parallel ranks have read in one pass of their loaders."""

    loader_pass: tuple[int, ...]
    first: Snapshot
    rows: dict[int, list[int]] = field(default_factory=dict)
    latest: dict[int, tuple[int, ...]] = field(default_factory=dict)  # may be padding, if it is the last

    def faults(self) -> Iterator[Fault]:
        total = sum(map(len, self.rows.values()))
        if any(len(set(rows)) < len(rows) for rows in self.rows.values()):
            return  # the data has repeats of its own
        repeats = total - len(set().union(*self.rows.values()))
        if repeats >= max(3, total / 8):
            yield Fault(
                "different-rows",
                "data-parallel ranks read the same rows within one epoch",
                f"{_SHARE_OUT} If they have a sampler, the dataset must be in the same order on each.",
                tuple(self.rows),
                (f"{repeats} of the {total} rows read had been read by another rank.",),
                _call_site(self.first),
                self.first.step,
            )


@dataclass
class _Order:
    epoch: Epoch
    steps: int = 0
    repeats: int = 0


class RowRules:
    """Those of one optimizer, with what they remember from step to step."""

    def __init__(self, checked: Counter[str]) -> None:
        self._checked = checked
        self._streaks: dict[tuple[int, ...], _Streak | None] = {}
        self._windows: dict[tuple[int, ...], _Window] = {}
        self._fed: dict[tuple[int, ...], dict[str, set[tuple[int, ...]]]] = {}
        self._orders: dict[int, dict[tuple[int, int], _Order]] = {}

    def tensor_faults(self, notes: Notes, kinship: Kinship) -> Iterator[Fault]:
        for group in kinship.tensor_groups:
            rows = {rank: tuple(_rows(notes[rank])) or None for rank in group if rank in notes}
            self._checked["same-rows"] += sum(map(bool, rows.values())) > 1
            if len(sides := alike(rows)) > 1:
                yield Fault(
                    "same-rows",
                    "tensor-parallel ranks read different rows",
                    "They work on one batch together. Give the sampler or the seed the data-parallel rank "
                    "and degree, not the global ones.",
                    tuple(group),
                    (" against ".join(map(name_ranks, sides)),),
                    _call_site(notes[sides[0][0]]),
                )

    def data_faults(self, notes: Notes, kinship: Kinship) -> Iterator[Fault]:
        for group in kinship.data_groups:
            ranks = [rank for rank in group if rank in notes]
            ranks = [
                rank
                for rank in ranks
                if not any(kinship.are_tensor_peers(rank, o) for o in ranks if o < rank)
            ]
            peers = {rank: notes[rank] for rank in ranks}
            yield from self._split_faults(peers)
            peers = self._without_constants(peers)
            if len(peers := {rank: note for rank, note in peers.items() if _rows(note)}) > 1:
                self._checked["different-rows"] += 1
                yield from self._step_faults(peers)
                yield from self._epoch_faults(peers)
        for rank, note in notes.items():
            yield from self._reshuffle_faults(rank, note)

    def _without_constants(self, notes: Notes) -> dict[int, Snapshot]:
        """A module that is called on its own may always be given the same, as a table of positions is."""
        fed: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        for feed in (feed for note in notes.values() for feed in note.feeds if feed.rows):
            fed[feed.callee].add(feed.rows)
        earlier, self._fed[tuple(notes)] = self._fed.get(tuple(notes), fed), fed
        constant = {callee for callee, rows in fed.items() if _is_constant(rows, earlier.get(callee, rows))}
        if constant == fed.keys():
            return dict(notes)
        return {
            rank: note._replace(feeds=tuple(feed for feed in note.feeds if feed.callee not in constant))
            for rank, note in notes.items()
        }

    def last_faults(self) -> Iterator[Fault]:
        for streak in filter(None, self._streaks.values()):
            if streak.from_the_start and streak.evidence >= _ALL_SHARED:
                yield streak.fault
        for window in self._windows.values():
            yield from window.faults()

    def _step_faults(self, notes: Notes) -> Iterator[Fault]:
        rows, group = {rank: _rows(note) for rank, note in notes.items()}, tuple(notes)
        same = [
            ranks for ranks in alike({rank: tuple(sorted(rows[rank])) for rank in rows}) if len(ranks) > 1
        ]
        distinct = {rank: set(each) for rank, each in rows.items() if len(set(each)) == len(each) >= 4}
        pairs = combinations(distinct, 2)
        overlaps = (
            pair for pair in pairs if 2 * len(distinct[pair[0]] & distinct[pair[1]]) >= len(rows[pair[0]])
        )
        if not (ranks := tuple(same[0]) if same else next(overlaps, ())):
            self._streaks[group] = None
            return
        what = f"data-parallel ranks read {'' if same else 'many of '}the same rows"
        first = notes[ranks[0]]
        fault = Fault("different-rows", what, _SHARE_OUT, ranks, (), _call_site(first), first.step)
        streak = self._streaks[group] = self._streaks.get(group) or _Streak(fault, group not in self._streaks)
        streak.evidence += _ALL_SHARED if same else _HALF_SHARED
        if streak.evidence >= _ENOUGH:
            yield streak.fault

    def _epoch_faults(self, notes: Notes) -> Iterator[Fault]:
        group, latest = tuple(notes), tuple(note.feeds[-1].loader_pass for note in notes.values())
        if (window := self._windows.get(group)) and window.loader_pass != latest:
            yield from self._windows.pop(group).faults()
        if not all(latest):
            return
        window = self._windows.setdefault(group, _Window(latest, notes[group[0]]))
        if sum(map(len, window.rows.values())) < _MOST_REMEMBERED:
            for (rank, note), current in zip(notes.items(), latest, strict=True):
                for feed in (feed for feed in note.feeds if feed.loader_pass == current and feed.rows):
                    window.rows.setdefault(rank, []).extend(window.latest.get(rank, ()))
                    window.latest[rank] = feed.rows

    def _split_faults(self, notes: Notes) -> Iterator[Fault]:
        """Ranks are compared call by call, since a step may span two epochs."""
        for feeds in zip(*(note.feeds for note in notes.values()), strict=False):
            for found in zip(*(feed.epochs for feed in feeds), strict=False):
                epochs = dict(zip(notes, found, strict=True))
                if len({epoch.rows for epoch in found}) > 1 or len({epoch.share for epoch in found}) < 2:
                    continue  # each rank may have data of its own
                self._checked["sampler-split"] += 1
                sides = alike({rank: (epoch.replicas, epoch.order) for rank, epoch in epochs.items()})
                if len(sides) > 1:
                    yield Fault(
                        "sampler-split",
                        "the ranks' samplers do not split one order of the dataset, so their shares overlap",
                        "Give DistributedSampler the same seed and num_replicas on every rank, and call "
                        "set_epoch on every rank with the same number.",
                        tuple(epochs),
                        tuple(f"{name_ranks(side)}: {_show(epochs[side[0]])}" for side in sides),
                        (("epoch", found[0].site),),
                    )

    def _reshuffle_faults(self, rank: int, note: Snapshot) -> Iterator[Fault]:
        epochs = {
            epoch.number: epoch for feed in note.feeds for epoch in feed.epochs if epoch.seed is not None
        }
        earlier = self._orders.get(rank, {})
        orders = dict(list(earlier.items())[-16:])
        for epoch in epochs.values():
            order = orders.setdefault((epoch.dataset, epoch.rows), _Order(epoch))
            if order.epoch.number != epoch.number:
                self._checked["sampler-reshuffle"] += 1
                repeats = order.repeats + 1 if order.epoch.order == epoch.order else 0
                # One step on a first batch may have been a warm-up.
                if repeats > 1 or (repeats and (order.steps > 1 or order.epoch.finished)):
                    yield Fault(
                        "sampler-reshuffle",
                        "a new epoch has the same order as the last",
                        "Call sampler.set_epoch(epoch) before each epoch's loop.",
                        (rank,),
                        (f"Both have {_show(epoch)}.",),
                        (("epoch", epoch.site),),
                    )
                order.steps, order.repeats = 0, repeats
            order.epoch, order.steps = epoch, order.steps + 1
        self._orders[rank] = orders


def _show(epoch: Epoch) -> str:
    order = "shuffle=False" if epoch.seed is None else f"seed={epoch.seed}, epoch={epoch.epoch}"
    return f"num_replicas={epoch.replicas}, {order}"
