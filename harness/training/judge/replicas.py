"""The rules on weights, gradients, optimizer state and settings."""

from collections import Counter
from collections.abc import Iterator
from itertools import product

from harness._util.wording import name_ranks
from harness.training.judge.kinship import Kinship, Notes, alike, merged
from harness.training.measure import comparable
from harness.training.pieces import GRADIENT, STATE, UPDATED, WEIGHT, Key, name_setting
from harness.training.snapshot import Fault, Mark, Snapshot

_STARTED_APART = (
    "The ranks built or loaded different weights, and nothing made them equal. "
    "Build the model from one seed, or broadcast rank 0's weights."
)
_DRIFTED = "Something changed it on only some ranks since the last step, or some ranks skipped a step."
_UNREDUCED = (
    "It was not reduced, or was changed afterwards. Look for a last microbatch under no_sync, a call that "
    "goes around the DDP wrapper, a reduction that is left out or on the wrong group, or clipping by a "
    "norm that differs by rank."
)
_UNMANAGED = (
    "No DDP or FSDP unit holds this parameter, so nothing reduces its gradient. "
    "Shard the module that holds it, or all_reduce its gradient."
)
_SKIPPED = (
    "The ranks have run different numbers of backward passes since their last steps. Look for a step or "
    "a batch that only some of them skip."
)
_TP_APART = (
    "These are tensor-parallel ranks, which each work it out for themselves. Look for dropout with a "
    "different seed on each, or for a layer that sees only part of the sequence."
)
_STATE_APART = "Only some ranks loaded or reset the optimizer's state, or some ranks skipped a step."
_UPDATED_APART = "The optimizer's update depends on the rank, or some ranks skipped it."
_SETTINGS_APART = (
    "A scheduler was stepped or loaded on only some ranks, or follows a value that differs by rank."
)


class ReplicaRules:
    def __init__(self, notes: Notes, kinship: Kinship, checked: Counter[str], exact: bool) -> None:
        self._notes, self._kinship, self._checked, self._exact = notes, kinship, checked, exact
        self._keys = list(dict.fromkeys(key for note in notes.values() for key in note.marks))

    def weights(self, is_first: bool) -> Iterator[Fault]:
        for key in self._of(WEIGHT):
            if sides := self._sides(key, "equal-weights"):
                yield self._fault("equal-weights", key, sides, _STARTED_APART if is_first else _DRIFTED)

    def updates(self) -> Iterator[Fault]:
        results = {key: self._sides(key, "equal-state") for key in self._of(STATE)}
        results |= {key: self._sides(key, "equal-weights") for key in self._of(UPDATED)}
        apart = {key.name for key, sides in results.items() if sides}
        hidden = any(note.spreads_weights for note in self._notes.values())
        for key in self._of(GRADIENT):
            # If the results agree by themselves, the optimizer has reduced a copy of it.
            if (sides := self._sides(key, "reduced-gradients")) and (hidden or key.name in apart):
                yield self._fault("reduced-gradients", key, sides, self._why_unreduced(key, sides))
        for key, sides in results.items():
            if sides and key.kind == UPDATED:
                yield self._fault("equal-weights", key, sides, _UPDATED_APART)
            elif sides:
                yield self._fault("equal-state", key, sides, _STATE_APART)

    def _why_unreduced(self, key: Key, sides: list[list[int]]) -> str:
        if self._kinship.are_tensor_peers(sides[0][0], sides[1][0]):
            return _TP_APART
        if len({len(self._notes[side[0]].feeds) for side in sides}) > 1:
            return _SKIPPED
        return _UNMANAGED if self._notes[sides[0][0]].roles[key.name].adopted else _UNREDUCED

    def _of(self, kind: str) -> list[Key]:
        return [key for key in self._keys if key.kind.startswith(kind)]

    def _sides(self, key: Key, rule: str) -> list[list[int]]:
        """The ranks that have each value, in the first set of replicas that has more than one."""
        for group in self._kinship.holders.get(key.name, ()):
            notes = {rank: self._notes[rank] for rank in group if rank in self._notes}
            places = {rank: _place(note, key) for rank, note in notes.items()}
            for replicas in (ranks for ranks in alike(places) if len(ranks) > 1):
                self._checked[rule] += 1
                marks = {rank: notes[rank].marks.get(key) for rank in replicas}
                sides = alike({rank: mark.digest if mark else "none" for rank, mark in marks.items()})
                if len(sides) > 1 and len(sides := self._beyond_rounding(sides, marks)) > 1:
                    return sides
        return []

    def _beyond_rounding(self, sides: list[list[int]], marks: dict[int, Mark | None]) -> list[list[int]]:
        """On a GPU, tensor-parallel ranks may round what they each work out in their own way."""
        if self._exact:
            return sides
        close = [
            (rank, other)
            for rank, other in product(marks, repeat=2)
            if self._kinship.are_tensor_peers(rank, other) and _is_close(marks[rank], marks[other])
        ]
        joined = merged([*sides, *close])
        return sorted(joined + [side for side in sides if not any(side[0] in group for group in joined)])

    def _fault(self, rule: str, key: Key, sides: list[list[int]], cause: str) -> Fault:
        facts = []
        for side in sides:
            mark = self._notes[side[0]].marks.get(key)
            facts.append(f"{name_ranks(side)}: {f'norm {mark.norm:.7g}' if mark else 'none'}")
        ranks = tuple(rank for side in sides for rank in side)
        return Fault(rule, f"replicas of {key} differ", cause, ranks, tuple(facts))


def _place(note: Snapshot, key: Key) -> object:
    """A gradient that is missing where the optimizer wants one counts as a value."""
    if mark := note.marks.get(key):
        return mark.place
    weight = note.marks.get(Key(WEIGHT, key.name))
    return weight.place if weight and key.kind == GRADIENT and note.roles[key.name].held else None


def _is_close(mark: Mark | None, other: Mark | None) -> bool:
    if mark is None or other is None:
        return False
    return abs(mark.norm - other.norm) <= max(1e-5, 4 * mark.epsilon) * mark.norm


def settings_groups(notes: Notes, kinship: Kinship) -> list[list[int]]:
    """Stages of a pipeline may each have their own settings. Those that start alike must stay so."""
    stages = {rank: repr(note.settings) for rank, note in notes.items() if note.passes_activations}
    return merged([*kinship.teams, *alike(stages)])


def settings_faults(notes: Notes, groups: list[list[int]], checked: Counter[str]) -> Iterator[Fault]:
    for group in groups:
        for ranks in alike({rank: len(notes[rank].settings) for rank in group if rank in notes}):
            checked["equal-settings"] += len(ranks) > 1
            first = notes[ranks[0]].settings
            for index, settings in enumerate(first):
                for name in settings:
                    values = {rank: notes[rank].settings[index].get(name) for rank in ranks}
                    sides = alike({rank: comparable(value) for rank, value in values.items()})
                    if len(sides) > 1:
                        where = f" of group {index}" * (len(first) > 1)
                        facts = tuple(f"{name_ranks(side)}: {values[side[0]]}" for side in sides)
                        what = f"{name_setting(name)}{where} differs between ranks"
                        yield Fault("equal-settings", what, _SETTINGS_APART, tuple(ranks), facts)
