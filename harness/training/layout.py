"""Along which axes each parameter is replicated or split, and so which ranks should read which samples.

Wrappers, meshes and the collectives on a parameter or its gradient say most of it, in each `Role`. Ranks
that nothing ties together are still replicas if they came by the same values, which chance cannot give.
Evidence is about one parameter, and never switches a rule off for another. The axes are torchtitan's.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

from harness._util.wording import counted
from harness.training.keys import GRADIENT, WEIGHT, Key
from harness.training.ranksets import Ranks, alike, group_of, merged
from harness.training.snapshot import (
    AXES,
    CONTEXT,
    EXPERT,
    PIPELINE,
    REPLICATE,
    SHARD,
    TENSOR,
    Axis,
    Role,
    Snapshot,
)

Snapshots = Mapping[int, Snapshot]  # of one step, by rank

_STEPS_TO_LEARN = 2  # some gradients are all zeros in the first
_PASSING = {"send", "recv", "all_to_all"}


class Layout:
    """Of the parameters of one optimizer, over all the ranks that have it."""

    def __init__(self) -> None:
        self.axes: dict[str, set[Axis]] = defaultdict(set)
        self.replicas: dict[str, list[Ranks]] = {}
        self.pipelines: list[Ranks] = []
        self.sharing: list[Ranks] = []  # ranks that train one model, other than by stages
        self.tensor_groups: list[Ranks] = []  # must be fed the same samples
        self.data_groups: list[Ranks] = []  # must read different ones
        self._roles: dict[int, dict[str, Role]] = defaultdict(dict)
        self._exchanges: dict[Ranks, set[str]] = defaultdict(set)
        self._contexts: list[Ranks] = []
        self._shown: set[tuple[int, str, bool]] = set()
        self._steps = 0

    def learn(self, snapshots: Snapshots) -> None:
        self._steps += 1
        shown = {
            (rank, name, role.reached)
            for rank, each in snapshots.items()
            for name, role in each.roles.items()
        }
        if shown <= self._shown and self._steps > _STEPS_TO_LEARN:
            return
        self._shown |= shown
        for rank, snapshot in snapshots.items():
            self._roles[rank] |= snapshot.roles
            self.pipelines = merged([*self.pipelines, (rank, *snapshot.stage_peers)])
            for op, ranks in snapshot.exchanges:
                self._exchanges[ranks].add(op)
            for name, role in snapshot.roles.items():
                self.axes[name].update(role.axes)
                if len(role.assumed) > 1 and not any(axis.splits for axis in role.axes):
                    self.axes[name].add(Axis(REPLICATE, role.assumed, splits=False))
        self._find_replicas()
        for name, ranks in self._twins(snapshots):
            if len(ranks) > 1 and not set(ranks) <= set(group_of(ranks[0], self.replicas[name])):
                self.axes[name].add(Axis(REPLICATE, ranks, splits=False))
        self._find_replicas()
        spans = (axis.ranks for axes in self.axes.values() for axis in axes)
        self.sharing = merged([*spans, *(ranks for ranks in self._exchanges if self._sliced(ranks))])
        self._find_readers(snapshots)

    def _find_replicas(self) -> None:
        for name, axes in self.axes.items():
            self.replicas[name] = merged(axis.ranks for axis in axes if not axis.splits)

    def _position(self, rank: int, role: Role) -> Hashable:
        """Ranks at different places along a split hold different things, whatever their values."""
        splits = [axis.ranks for axis in role.axes if axis.splits]
        return tuple(ranks.index(rank) for ranks in (*splits, group_of(rank, self.pipelines)))

    def _twins(self, snapshots: Snapshots) -> Iterator[tuple[str, Ranks]]:
        """Each parameter, with ranks whose values show that they replicate it."""
        evidence: dict[tuple[str, str], dict[int, Hashable]] = defaultdict(dict)
        for rank, snapshot in snapshots.items():
            weights = {
                name: mark for name in snapshot.roles if (mark := snapshot.marks.get(Key(WEIGHT, name)))
            }
            starts: dict[int, list[int]] = defaultdict(list)
            for name, weight in weights.items():
                if weight.varies and not snapshot.roles[name].may_be_split:
                    starts[snapshot.roles[name].model].append(weight.digest)
            models = {model: hash(tuple(digests)) for model, digests in starts.items()}
            trained = {role.model for role in snapshot.roles.values() if role.held}
            beside = tuple(digest for model, digest in models.items() if model in trained) or None
            dataset = _shared_dataset(snapshot)
            for name, weight in weights.items():
                role, gradient = snapshot.roles[name], snapshot.marks.get(Key(GRADIENT, name))
                if role.held and not (role.reached or gradient):
                    continue  # its first use may show it to be an expert
                clues: dict[str, Hashable] = {}
                if not role.may_be_split:
                    # Ones and zeros say nothing for themselves, so they go by the rest of their model.
                    rest = models.get(role.model, beside if role.held else None)
                    clues["start"] = weight.digest if weight.varies else rest
                    clues["sampler"] = dataset if role.model else None
                if gradient and gradient.varies:
                    is_enough = role.is_matrix and not role.may_be_split
                    clues["gradient"] = gradient.digest if is_enough else (gradient.digest, weight.digest)
                for kind, clue in clues.items():
                    if clue is not None:
                        evidence[name, kind][rank] = self._position(rank, role), weight.place, clue
        for (name, _), clues_by_rank in evidence.items():
            yield from ((name, ranks) for ranks in alike(clues_by_rank))

    def _sliced(self, ranks: Ranks) -> list[str]:
        """The matrices of which each of these ranks has its own, with no wrapper to say why."""
        return [
            name
            for name, role in self._roles[ranks[0]].items()
            if role.is_matrix
            and not role.axes
            and not set(ranks) <= set(group_of(ranks[0], self.replicas[name]))
        ]

    def _find_readers(self, snapshots: Snapshots) -> None:
        # A column-parallel layer and a row-parallel one, whose results are summed.
        by_hand = [ranks for ranks, ops in self._exchanges.items() if ops == {"all_reduce"}]
        by_hand = [ranks for ranks in by_hand if len(self._sliced(ranks)) > 1]
        self.tensor_groups = merged([*(each.tensor_peers for each in snapshots.values()), *by_hand])
        axes = {axis for axes in self.axes.values() for axis in axes}
        groups = [each.data_peers for each in snapshots.values() if each.data_peers]
        groups += [axis.ranks for axis in axes if axis.name == SHARD]
        groups = merged(groups or alike({rank: self._replica_of(rank) for rank in snapshots}))
        self._contexts = merged([*self._contexts, *self._splitting_sequences(snapshots, groups)])
        together = [axis.ranks for axis in axes if axis.name in (TENSOR, CONTEXT)]
        together = merged([*together, *self.tensor_groups, *self._contexts])
        readers = ({group_of(rank, together): rank for rank in reversed(group)} for group in groups)
        self.data_groups = [tuple(sorted(each.values())) for each in readers if len(each) > 1]

    def _replica_of(self, rank: int) -> Hashable:
        """Equal on ranks that replicate the whole model, less any experts."""
        roles = self._roles[rank]
        has_experts = any(rank in ranks and "all_to_all" in ops for ranks, ops in self._exchanges.items())
        names = [name for name in roles if roles[name].model] or list(roles)
        names = [name for name in names if not (has_experts and roles[name].may_be_split)]
        return frozenset(group_of(rank, self.replicas[name]) for name in names) or None

    def _splitting_sequences(self, snapshots: Snapshots, groups: list[Ranks]) -> Iterator[Ranks]:
        """Replicas that are fed the same, and whose model then takes each rank's own part of it."""
        for group in groups:
            fed = {rank: snapshots[rank].fed for rank in group if rank in snapshots}
            for ranks in alike({rank: tuple(read.samples for read in fed[rank]) or None for rank in fed}):
                results = {tuple(read.result for read in fed[rank]) for rank in ranks}
                ends_apart = len(results) > 1 and not any(None in each for each in results)
                passes_round = self._exchanges.get(ranks, set()) & _PASSING and not self._has_experts(ranks)
                if ends_apart or passes_round:
                    yield ranks

    def _has_experts(self, ranks: Ranks) -> bool:
        named = any(axis.name == EXPERT for axes in self.axes.values() for axis in axes)
        return named or bool(self._sliced(ranks))

    @property
    def is_split(self) -> bool:
        """Whether ranks are known to hold different parts of one model."""
        declared = any(axis.splits for axes in self.axes.values() for axis in axes)
        by_hand = any(
            "all_gather" not in ops and self._sliced(ranks) for ranks, ops in self._exchanges.items()
        )
        return declared or by_hand or bool(self.pipelines)

    def describe(self) -> dict[str, str]:
        """For each parameter, such as `replicate 2 x shard 4`."""
        sliced = {ranks: set(self._sliced(ranks)) for ranks in self._exchanges}
        found = {}
        for rank, roles in sorted(self._roles.items()):
            for name in (name for name in roles if name not in found):
                axes = {axis for axis in self.axes[name] if rank in axis.ranks}
                for ranks, ops in self._exchanges.items():
                    if rank in ranks and name in sliced[ranks]:
                        axes.add(Axis(EXPERT if "all_to_all" in ops else TENSOR, ranks, splits=True))
                axes.add(Axis(PIPELINE, group_of(rank, self.pipelines), splits=True))
                found[name] = " x ".join(self._words(axes)) or "each rank's own"
        return found

    def _words(self, axes: set[Axis]) -> Iterator[str]:
        renamed = dict.fromkeys(self.tensor_groups, TENSOR) | dict.fromkeys(self._contexts, CONTEXT)
        named = {
            axis._replace(name=renamed.get(axis.ranks, axis.name)) if not axis.splits else axis
            for axis in axes
        }
        for name, ranks, splits in sorted(named, key=lambda axis: (AXES.index(axis.name), axis)):
            if len(ranks) > 1:
                yield (
                    f"{name} {len(ranks)}" if splits or name == REPLICATE else f"{name} {len(ranks)} (whole)"
                )


def _shared_dataset(snapshot: Snapshot) -> int | None:
    """The size of one of which a distributed sampler gives this rank a share, where nothing else speaks."""
    if snapshot.exchanges or snapshot.data_peers:
        return None
    epochs = (read.epoch for read in snapshot.drawn if read.epoch)
    return next((epoch.size for epoch in epochs if epoch.share is not None), None)


def summarise(descriptions: Mapping[str, str]) -> list[str]:
    counts = Counter(descriptions.values())
    examples = {words: name for name, words in reversed(list(descriptions.items()))}
    if len(counts) == 1:
        return list(counts)
    return [
        f"{words}: {counted(count, 'parameter')}, such as {examples[words]}"
        for words, count in counts.items()
    ]
