"""The rules on what ranks that train one model must have in common."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from harness._util.wording import counted, name_ranks
from harness.training.keys import (
    BUFFER,
    GRADIENT,
    STATE,
    UPDATED,
    WEIGHT,
    WORKING,
    Key,
    comparable,
    name_setting,
)
from harness.training.ranksets import Ranks, alike, group_of, merged
from harness.training.rules.rule import Fault, TeamRule, TeamStep
from harness.training.snapshot import EXPERT, TENSOR, Mark, Snapshot


class _ReplicaRule(TeamRule):
    def sides(self, step: TeamStep, key: Key) -> list[Ranks]:
        """The ranks that have each value, in the first set of replicas that has more than one."""
        groups = step.layout.replicas.get(key.name, [])
        if key.kind == WORKING:  # it is whole on ranks that each hold a shard of its master
            axes = step.layout.axes[key.name]
            groups = merged(
                each.ranks for each in axes if not each.splits or each.name not in (TENSOR, EXPERT)
            )
        for group in groups:
            for ranks in alike({rank: _place(each, key) for rank, each in step.among(group).items()}):
                self.checked |= len(ranks) > 1
                marks = {rank: step.snapshots[rank].marks.get(key) for rank in ranks}
                sides = alike({rank: mark.digest if mark else "none" for rank, mark in marks.items()})
                if len(sides) > 1 and len(sides := _beyond_rounding(step, sides, marks)) > 1:
                    return sides
        return []

    def differ(
        self, step: TeamStep, key: Key, sides: list[Ranks], advice: str, is_effect: bool = False
    ) -> Fault:
        marks = (step.snapshots[side[0]].marks.get(key) for side in sides)
        norms = [f"norm {mark.norm:.7g}" if mark else "none" for mark in marks]
        facts = tuple(f"{name_ranks(side)}: {norm}" for side, norm in zip(sides, norms, strict=True))
        if len(set(norms)) == 1:
            facts += ("so they differ in their last bits, their order, their signs or their dtype",)
        first, what = step.snapshots[sides[0][0]], f"replicas of {key} differ"
        return self.fault(first, sum(sides, ()), what, advice, facts=facts, is_effect=is_effect)


def _place(snapshot: Snapshot, key: Key) -> object:
    """A gradient that is missing where the optimizer wants one counts as a value."""
    if key.kind != GRADIENT or snapshot.joins:  # a rank that has joined steps ZeRO with none
        return (mark := snapshot.marks.get(key)) and mark.place
    mark = snapshot.marks.get(key) or snapshot.marks.get(Key(WEIGHT, key.name))
    return mark.place if mark and snapshot.roles[key.name].held else None


def _beyond_rounding(step: TeamStep, sides: list[Ranks], marks: dict[int, Mark | None]) -> list[Ranks]:
    """On a GPU, tensor-parallel ranks may round what they each work out in their own way."""
    if step.exact:
        return sides
    close = [
        (rank, other)
        for rank, other in combinations(marks, 2)
        if other in group_of(rank, step.layout.tensor_groups)
        if (a := marks[rank]) and (b := marks[other])
        if abs(a.norm - b.norm) <= max(1e-5, 4 * a.epsilon) * a.norm
    ]
    joined = merged([*sides, *close])
    return sorted({group_of(side[0], joined) for side in sides})


class EqualWeights(_ReplicaRule):
    name, holds = "equal-weights", "Replicas have equal weights."
    _advice = (
        "The ranks built or loaded different weights, and nothing made them equal. "
        "Build the model from one seed, or broadcast rank 0's weights."
    )

    def step(self, step: TeamStep) -> Iterator[Fault]:
        for key in *step.keys(WEIGHT), *step.keys(WORKING), *step.keys(BUFFER):
            if sides := self.sides(step, key):
                yield self.differ(step, key, sides, self._advice)
        self._advice = (
            "Something changed it on only some ranks since the last step, or some ranks skipped a step. If "
            "the optimizer holds a master copy of it, that got another gradient on each."
        )
        for key in step.keys(UPDATED):
            if sides := self.sides(step, key):
                advice = "The optimizer's update depends on the rank, or some ranks skipped it."
                yield self.differ(step, key, sides, advice, is_effect=True)


class ReducedGradients(_ReplicaRule):
    name, holds = "reduced-gradients", "Each gradient is reduced, so replicas have equal gradients."

    def step(self, step: TeamStep) -> Iterator[Fault]:
        for rank, snapshot in step.snapshots.items():
            self.checked |= len(snapshot.data_peers) > 1
            if kept := [name for name, role in snapshot.roles.items() if role.unreduced]:
                advice = (
                    "The last backward pass before the step ran under set_requires_gradient_sync(False) or "
                    "set_requires_all_reduce(False). It is the last microbatch that must sync."
                )
                yield self.fault(
                    snapshot, [rank], f"FSDP has not reduced all of the gradient of {kept[0]}", advice
                )
        must_agree = step.gradients_are_final or any(each.spreads_weights for each in step.snapshots.values())
        for key in step.keys(GRADIENT):
            # If the results agree by themselves, the optimizer has reduced a copy of it.
            if (sides := self.sides(step, key)) and (must_agree or self._has_effect(step, key.name)):
                yield self.differ(step, key, sides, self._advice(step, key, sides))

    def _has_effect(self, step: TeamStep, name: str) -> bool:
        return any(
            self.sides(step, key) for key in (Key(UPDATED, name), *step.keys(STATE)) if key.name == name
        )

    def _advice(self, step: TeamStep, key: Key, sides: list[Ranks]) -> str:
        if sides[1][0] in group_of(sides[0][0], step.layout.tensor_groups):
            return (
                "These are tensor-parallel ranks, which each work it out for themselves. Look for a model or "
                "dropout with a different seed on each, or for a layer that sees only part of the sequence."
            )
        if len({len(step.snapshots[side[0]].fed) for side in sides}) > 1:
            return (
                "The ranks have run different numbers of backward passes since their last steps. Look for a "
                "step or a batch that only some of them skip."
            )
        if (role := step.snapshots[sides[0][0]].roles[key.name]).assumed and not role.axes:
            return (
                "No DDP or FSDP unit holds this parameter, so nothing reduces its gradient. "
                "Put it in a module that one wraps, or all_reduce its gradient."
            )
        return (
            "It was not reduced, or was changed afterwards. Look for a last microbatch under no_sync, a call "
            "that goes around the DDP wrapper, a reduction that is left out or on the wrong group, or "
            "clipping by a norm that differs by rank."
        )


class EqualState(_ReplicaRule):
    name, holds = "equal-state", "Replicas have equal optimizer state."

    def step(self, step: TeamStep) -> Iterator[Fault]:
        for key in step.keys(STATE):
            if sides := self.sides(step, key):
                advice = (
                    "Only some ranks loaded or reset the optimizer's state, or some ranks skipped a step."
                )
                yield self.differ(step, key, sides, advice)


class EqualSettings(TeamRule):
    name, holds = "equal-settings", "Ranks agree on the learning rate and the optimizer's other settings."
    compares_values = False
    _stages: list[Ranks] | None = None

    def step(self, step: TeamStep) -> Iterator[Fault]:
        if self._stages is None:  # each may have its own settings, but those that start alike must stay so
            stages = (step.among(pipeline) for pipeline in step.layout.pipelines)
            self._stages = [
                ranks
                for each in stages
                for ranks in alike({rank: repr(each[rank].settings) for rank in each})
            ]
        for group in merged([*step.layout.sharing, *self._stages]):
            for ranks in alike({rank: len(each.settings) for rank, each in step.among(group).items()}):
                self.checked |= len(ranks) > 1
                yield from self._compare(step.among(ranks))

    def _compare(self, snapshots: dict[int, Snapshot]) -> Iterator[Fault]:
        in_any_order = {rank: repr(sorted(map(repr, each.settings))) for rank, each in snapshots.items()}
        if len(alike(in_any_order)) == 1:  # groups that are made from a set come in each rank's own order
            return
        first = next(iter(snapshots.values()))
        for index, settings in enumerate(first.settings):
            for name in settings:
                values = {rank: each.settings[index].get(name) for rank, each in snapshots.items()}
                if len(sides := alike({rank: comparable(value) for rank, value in values.items()})) > 1:
                    where = f" of group {index}" if len(first.settings) > 1 else ""
                    yield self.fault(
                        first,
                        snapshots,
                        f"{name_setting(name)}{where} differs between ranks",
                        "A scheduler was stepped or loaded on only some ranks, or follows a value "
                        "that differs by rank.",
                        facts=tuple(f"{name_ranks(side)}: {values[side[0]]}" for side in sides),
                    )


class EqualSteps(TeamRule):
    name, holds = "equal-steps", "Ranks that train one model take the same steps, and no shard skips one."
    compares_values = False
    _ADVICE = (
        "Some ranks skip a step on their own, such as for a loss that is not finite. "
        "Have all ranks decide together."
    )

    def __init__(self) -> None:
        self._taken: Counter[int] = Counter()
        self._last: TeamStep | None = None

    def step(self, step: TeamStep) -> Iterator[Fault]:
        if any(each.joins for each in step.snapshots.values()):  # DDP's `join` is there to allow this
            self._last = None
            return
        self._last = step
        self._taken.update(step.snapshots.keys())
        for group in {group for each in step.snapshots.values() for group in each.reductions}:
            counts = {rank: each.reductions.get(group, 0) for rank, each in step.among(group).items()}
            if len(sides := alike(counts)) > 1:
                since = {side: counted(counts[side[0]], "reduction") for side in sides}
                facts = tuple(
                    f"{name_ranks(side)}: {since[side]} in backward since its last step" for side in sides
                )
                what = "some ranks have skipped a step that the others took"
                yield self.fault(step.snapshots[sides[0][0]], counts, what, self._ADVICE, facts=facts)

    def end(self) -> Iterator[Fault]:
        if last := self._last:
            stages = (
                [rank for rank in pipeline if rank in self._taken] for pipeline in last.layout.pipelines
            )
            for group in merged([*last.layout.sharing, *stages]):
                self.checked = True
                if len(sides := alike({rank: self._taken[rank] for rank in group})) > 1:
                    what = "ranks that train one model have taken different numbers of steps"
                    facts = tuple(f"{name_ranks(side)}: {self._taken[side[0]]}" for side in sides)
                    yield self.fault(
                        next(iter(last.snapshots.values())), group, what, self._ADVICE, facts=facts
                    )
