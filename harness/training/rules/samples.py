"""The rules on what ranks and loader workers read.

Each is applied to the samples as loaders give them, which augmentation cannot hide, and as models are fed
them, which needs no loader.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

from harness._util.wording import name_ranks
from harness.training.ranksets import Ranks, alike
from harness.training.rules.rule import Fault, TeamRule, TeamStep
from harness.training.snapshot import Epoch, Read, Snapshot

# Ranks that sample at random share samples now and then, so the evidence has to add up over steps in a row.
_ALL_SHARED, _HALF_SHARED, _ENOUGH = 3, 2, 6
_MOST_REMEMBERED = 65_536  # samples of one epoch, for each reader

_Reads = Mapping[int, tuple[Read, ...]]  # by rank


def _drawn(snapshot: Snapshot) -> tuple[Read, ...]:
    return () if snapshot.draws_mislead else snapshot.drawn


_WAYS: tuple[Callable[[Snapshot], tuple[Read, ...]], ...] = (_drawn, lambda snapshot: snapshot.fed)


@dataclass
class Pass:
    """What several readers have read in one epoch."""

    first: Snapshot
    epochs: dict[int, Epoch]
    samples: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    latest: dict[int, tuple[int, ...]] = field(default_factory=dict)  # may be padding, if it is the last

    def add(self, reader: int, samples: tuple[int, ...]) -> None:
        if len(self.samples[reader]) < _MOST_REMEMBERED:
            self.samples[reader] += self.latest.get(reader, ())
            self.latest[reader] = samples

    def overlap(self, reader: str) -> str | None:
        if any(len(set(each)) < len(each) for each in self.samples.values()):
            return None  # the data has repeats of its own
        total = sum(map(len, self.samples.values()))
        repeats = total - len(set().union(*self.samples.values()))
        fact = f"{repeats} of the {total} samples read had been read by another {reader}."
        return fact if repeats >= max(3, total / 8) else None


class _EpochRule(TeamRule):
    """Follows the epochs of data-parallel ranks, call by call, since a step may span two."""

    def __init__(self) -> None:
        self._passes: dict[Hashable, Pass] = {}

    def follow(self, step: TeamStep, with_shares: bool) -> Iterator[Fault]:
        earlier, self._passes = self._passes, {}
        for snapshots in map(step.among, step.layout.data_groups):
            for way in _WAYS:
                for reads in zip(*map(way, snapshots.values()), strict=False):
                    epochs = {
                        rank: read.epoch for rank, read in zip(snapshots, reads, strict=True) if read.epoch
                    }
                    if len(epochs) < max(2, len(snapshots)) or _have_shares(epochs) != with_shares:
                        continue
                    if all(epoch.length or epoch.size is None for epoch in epochs.values()):
                        self.checked = True
                        key = (
                            way,
                            reads[0].source,
                            tuple((rank, each.number) for rank, each in epochs.items()),
                        )
                        new = Pass(snapshots[min(epochs)], epochs)
                        self._passes.setdefault(key, earlier.pop(key, new))
                        for rank, read in zip(snapshots, reads, strict=True):
                            self._passes[key].add(rank, read.samples)
        yield from self._judge(earlier)

    def _judge(self, passes: dict[Hashable, Pass]) -> Iterator[Fault]:
        for each in passes.values():
            if fact := each.overlap("rank"):
                sites = (("epoch", each.epochs[min(each.epochs)].site),)
                yield self.fault(
                    each.first, each.epochs, *self.explain(each.epochs), facts=(fact,), sites=sites
                )

    def explain(self, epochs: Mapping[int, Epoch]) -> tuple[str, str]:
        raise NotImplementedError

    def end(self) -> Iterator[Fault]:
        return self._judge(self._passes)


def _have_shares(epochs: Mapping[int, Epoch]) -> bool:
    return len({epoch.share for epoch in epochs.values()} - {None}) == len(epochs)


class SamplerSplit(_EpochRule):
    name, holds = "sampler-split", "Distributed samplers split an epoch without overlap."

    def step(self, step: TeamStep) -> Iterator[Fault]:
        for snapshots in map(step.among, step.layout.data_groups):
            for reads in zip(*(each.drawn for each in snapshots.values()), strict=False):
                epochs = {rank: read.epoch for rank, read in zip(snapshots, reads, strict=True) if read.epoch}
                # Datasets of different sizes are each rank's own.
                if len({epoch.size for epoch in epochs.values()}) == 1 and _have_shares(epochs):
                    self.checked |= len(epochs) > 1
                    if len(sides := alike({rank: epoch.split for rank, epoch in epochs.items()})) > 1:
                        facts = tuple(f"{name_ranks(side)}: {epochs[side[0]].split}" for side in sides)
                        first, sites = snapshots[min(epochs)], (("epoch", reads[0].site),)
                        yield self.fault(first, epochs, *self.explain(epochs), facts=facts, sites=sites)
        yield from self.follow(step, with_shares=True)

    def explain(self, epochs: Mapping[int, Epoch]) -> tuple[str, str]:
        return "the ranks' samplers do not split one order of the dataset, so their shares overlap", (
            "Every rank must shuffle alike, and only then take its share. Give the sampler the same seed and "
            "num_replicas on each, call set_epoch on each with the same number, and build the dataset in the "
            "same order on each."
        )


@dataclass
class _Streak:
    fault: Fault
    from_the_start: bool
    evidence: int = 0


class DifferentSamples(_EpochRule):
    name, holds = "different-rows", "Data-parallel ranks read different samples."

    def __init__(self) -> None:
        super().__init__()
        self._streaks: dict[Hashable, _Streak | None] = {}
        self._earlier: dict[Hashable, dict[Hashable, set[tuple[int, ...]]]] = {}

    def step(self, step: TeamStep) -> Iterator[Fault]:
        for group in step.layout.data_groups:
            for way in _WAYS:
                key, snapshots = (group, way), step.among(group)
                reads = self._without_constants(key, {rank: way(each) for rank, each in snapshots.items()})
                if sum(any(read.samples for read in each) for each in reads.values()) > 1:
                    self.checked = True
                    yield from self._follow_streak(key, snapshots, reads)
        yield from self.follow(step, with_shares=False)

    def _without_constants(self, key: Hashable, reads: _Reads) -> _Reads:
        """A module that is called on its own may always be given the same, as a table of positions is."""
        now: dict[Hashable, set[tuple[int, ...]]] = defaultdict(set)
        for read in (read for each in reads.values() for read in each if read.samples):
            now[read.source].add(read.samples)
        earlier, self._earlier[key] = self._earlier.get(key, now), now
        constant = {source for source in now if _are_prefixes(now[source] | earlier.get(source, set()))}
        if constant == now.keys():
            return reads
        return {rank: tuple(read for read in reads[rank] if read.source not in constant) for rank in reads}

    def _follow_streak(
        self, key: Hashable, snapshots: Mapping[int, Snapshot], reads: _Reads
    ) -> Iterator[Fault]:
        ranks, evidence = _sharing(reads)
        if not ranks:
            self._streaks[key] = None
            return
        what = f"data-parallel ranks read {'' if evidence == _ALL_SHARED else 'many of '}the same samples"
        epochs = {rank: read.epoch for rank in ranks for read in reads[rank] if read.epoch}
        sites = (("input", reads[ranks[0]][0].site),)
        fault = self.fault(snapshots[ranks[0]], ranks, what, self.explain(epochs)[1], sites=sites)
        streak = self._streaks[key] = self._streaks.get(key) or _Streak(fault, key not in self._streaks)
        streak.evidence += evidence
        if streak.evidence >= _ENOUGH:
            yield streak.fault

    def explain(self, epochs: Mapping[int, Epoch]) -> tuple[str, str]:
        advice = (
            "Give each rank its own share of the data: use a DistributedSampler, or split a stream by rank. "
            "If samples are made at random, seed their generator by the rank."
        )
        if epochs and all(epoch.split or epoch.share is not None for epoch in epochs.values()):
            advice = (
                "Give the sampler the data-parallel degree, and the rank within it, which is not LOCAL_RANK."
            )
        return "data-parallel ranks read the same samples within one epoch", advice

    def end(self) -> Iterator[Fault]:
        for streak in filter(None, self._streaks.values()):
            if streak.from_the_start and streak.evidence >= _ALL_SHARED:
                yield streak.fault
        yield from super().end()


def _are_prefixes(calls: set[tuple[int, ...]]) -> bool:
    """Positions are cut to the batch's length, so a longer call starts with a shorter one."""
    longest = max(calls, key=len)
    return all(samples == longest[: len(samples)] for samples in calls)


def _sharing(reads: _Reads) -> tuple[Ranks, int]:
    """Ranks that share most of a step's samples. A smaller input, such as a set of anchors, may be shared."""
    by_source: dict[int, dict[Hashable, list[int]]] = {rank: defaultdict(list) for rank in reads}
    for rank, each in reads.items():
        for read in each:
            by_source[rank][read.source] += read.samples
    pooled = {
        rank: sorted(sample for read in each for sample in read.samples) for rank, each in reads.items()
    }
    if same := [ranks for ranks in alike({rank: tuple(pooled[rank]) or None for rank in reads}) if ranks[1:]]:
        return same[0], _ALL_SHARED
    for rank, other in combinations(reads, 2):
        shared = sum(
            len(samples)
            for source, samples in by_source[rank].items()
            if len(set(samples)) == len(samples) >= 4
            if 2 * len(set(samples).intersection(by_source[other].get(source, ()))) >= len(samples)
        )
        if 2 * shared > len(pooled[rank]):
            return (rank, other), _HALF_SHARED
    return (), 0


class SameSamples(TeamRule):
    name, holds = "same-rows", "Tensor-parallel ranks read the same samples."

    def step(self, step: TeamStep) -> Iterator[Fault]:
        for snapshots in map(step.among, step.layout.tensor_groups):
            fed = {rank: tuple(read.samples for read in each.fed) or None for rank, each in snapshots.items()}
            self.checked |= sum(map(bool, fed.values())) > 1
            if len(sides := alike(fed)) > 1:
                yield self.fault(
                    first := snapshots[sides[0][0]],
                    snapshots,
                    "tensor-parallel ranks read different samples",
                    "They work on one batch together. Give the sampler or the seed the data-parallel rank "
                    "and degree, not the global ones.",
                    facts=(" against ".join(map(name_ranks, sides)),),
                    sites=(("input", first.fed[0].site),),
                )
