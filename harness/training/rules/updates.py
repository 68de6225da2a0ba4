"""The rules on whether a step trains what it should. They need no second rank."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from harness._util.wording import listed
from harness.training.keys import GRADIENT, PREFIX, ROUNDED, UPDATED, WEIGHT, WORKING, Key
from harness.training.rules.rule import Fault, RankRule, TeamRule, TeamStep
from harness.training.snapshot import Snapshot

_FLOAT32 = 2.0**-23
_STALE = (
    "The optimizer was given another model's parameters, or was made before the model was sharded, moved, "
    "copied or changed. Make it afterwards."
)
_MOST_BAD_STEPS = 16  # that a search for a learning rate, or a loop that rolls back, may take with NaN


def _owned(rank: int, snapshot: Snapshot, name: str) -> tuple[int | None, str]:
    """Ranks may share the optimizer's work on a parameter out, but stages may only share its name."""
    return rank if snapshot.stage_peers else None, name


class LiveParameters(RankRule):
    name, holds = "live-parameters", "The optimizer holds the parameters that the model uses."

    def step(self, rank: int, snapshot: Snapshot) -> Iterator[Fault]:
        roles, self.checked = snapshot.roles, True
        idle = [name for name, role in roles.items() if role.idle]
        if not idle or any(Key(GRADIENT, name) in snapshot.marks for name in roles if roles[name].held):
            return
        if orphans := [name for name, role in roles.items() if role.orphan and not role.claimed]:
            what = f"the optimizer holds stale parameters, so it does not train {listed(orphans, limit=1)}"
            fact = f"{len(idle)} of its parameters are not in the model that ran, and have no gradient."
            yield self.fault(snapshot, [rank], what, _STALE, facts=(fact,))


@dataclass
class _Orphan:
    first: Snapshot
    digest: int
    last_step: int


class TrainedParameters(RankRule):
    """It waits for the end, as an optimizer may yet take a parameter on, or the loop update it by hand."""

    name, holds = "trained-parameters", "Each parameter that gets a gradient is stepped, wherever it is held."

    def __init__(self) -> None:
        self._orphans: dict[tuple[int, str], _Orphan] = {}
        self._trained: set[tuple[int | None, str]] = set()
        self._steps = 0

    def step(self, rank: int, snapshot: Snapshot) -> tuple[()]:
        self.checked, self._steps = True, max(self._steps, snapshot.step)
        for name, role in snapshot.roles.items():
            weight, orphan = snapshot.marks.get(Key(WEIGHT, name)), self._orphans.get((rank, name))
            if role.held:
                self._trained.add(_owned(rank, snapshot, name))
            elif weight and orphan:
                orphan.last_step = snapshot.step
                self._trained.update([(rank, name)] if weight.digest != orphan.digest else [])
            elif weight and role.orphan and not (snapshot.has_masters and weight.epsilon > _FLOAT32):
                self._orphans[rank, name] = _Orphan(snapshot, weight.digest, snapshot.step)
        return ()

    def end(self) -> Iterator[Fault]:
        for (rank, name), orphan in self._orphans.items():
            first = orphan.first
            could_change = orphan.last_step - first.step > (1 if first.has_masters else 0)
            if self._trained & {(rank, name), (None, name)}:
                continue
            if could_change or (self._steps == 1 and not first.has_masters):
                advice = "Give it to the optimizer. If it is in a plain list, use an nn.ModuleList."
                if first.roles[name].claimed:
                    advice = "An optimizer was made for it, but its step() is never called."
                elif any(role.idle for role in first.roles.values()):
                    advice = _STALE
                what = f"{name} gets a gradient, but no optimizer steps it, and it never changes"
                frozen = "If it is meant to be frozen, call requires_grad_(False) on it."
                yield self.fault(first, [rank], what, f"{advice} {frozen}")


class ClearedGradients(RankRule):
    name, holds = "cleared-gradients", "Gradients are cleared between steps."

    def step(self, rank: int, snapshot: Snapshot) -> Iterator[Fault]:
        self.checked |= snapshot.step > 1
        for name, role in snapshot.roles.items():
            if role.uncleared and (role.held or (role.orphan and snapshot.has_masters)):
                what = f"backward added to the gradient of {name} that the last step had used"
                owner = "optimizer" if role.held else "model, as well as on the optimizer of its master copy,"
                yield self.fault(snapshot, [rank], what, f"Call zero_grad() on the {owner} after each step.")
                return


class FiniteWeights(RankRule):
    name, holds = "finite-weights", "Weights stay finite."

    def __init__(self) -> None:
        self._faults: dict[tuple[int, str], Fault] = {}

    def step(self, rank: int, snapshot: Snapshot) -> Iterator[Fault]:
        self.checked = True
        for key, mark in snapshot.marks.items():
            if key.kind != UPDATED:
                continue
            before, place = snapshot.marks[Key(WEIGHT, key.name)], (rank, PREFIX.sub("", key.name))
            if math.isfinite(mark.norm):
                self._faults.pop(place, None)
            elif not (math.isinf(before.norm) and math.isinf(mark.norm)):  # a learnt mask may hold -inf
                fault = self._faults[place] = self._faults.get(place) or self._explain(
                    rank, snapshot, key.name
                )
                if snapshot.step >= fault.snapshot.step + _MOST_BAD_STEPS:
                    yield fault

    def _explain(self, rank: int, snapshot: Snapshot, name: str) -> Fault:
        gradient = snapshot.marks.get(Key(GRADIENT, name))
        if not math.isfinite(snapshot.marks[Key(WEIGHT, name)].norm):
            advice = "It was so before the step. Look for memory that to_empty made, or a damaged checkpoint."
        elif gradient and not math.isfinite(gradient.norm):
            advice = "Its gradient was NaN or inf. torch.autograd.detect_anomaly() names the operator."
        else:
            advice = "Its gradient was finite. Look at the learning rate, and for Adam's eps in float16."
        return self.fault(snapshot, [rank], f"the weight {name} is not finite", advice)

    def end(self) -> list[Fault]:
        return list(self._faults.values())


def _has_others(snapshot: Snapshot) -> bool:
    """Whether the rank has another optimizer."""
    return snapshot.optimizer > 1 or any(role.claimed for role in snapshot.roles.values())


class ChangingWeights(TeamRule):
    name, holds = "changing-weights", "The weights that the model uses change, through master copies too."
    compares_values = False

    def __init__(self) -> None:
        self._first: dict[int, Snapshot] = {}
        self._last: dict[int, Snapshot] = {}
        self._used: dict[int, set[str]] = defaultdict(set)  # by rank, the weights that backward has reached
        self._digests: dict[tuple[int, Key], int] = {}
        self._changed: set[Key] = set()  # from one step to another, on any rank
        self._moves: Counter[tuple[int | None, str]] = Counter()  # the steps that have changed it
        self._steps = 0

    def step(self, step: TeamStep) -> tuple[()]:
        self._steps += 1
        moved = set()
        for rank, snapshot in step.snapshots.items():
            self._first.setdefault(rank, snapshot)
            self._last[rank], marks = snapshot, snapshot.marks
            for key, mark in marks.items():
                if key.kind in (WEIGHT, WORKING, ROUNDED):
                    if self._digests.setdefault((rank, key), mark.digest) != mark.digest:
                        self._changed.add(key)
                elif key.kind == UPDATED and mark.digest != marks[Key(WEIGHT, key.name)].digest:
                    moved.add(_owned(rank, snapshot, key.name))
            self._used[rank].update(name for name, role in snapshot.roles.items() if role.reached)
        self._moves.update(moved)
        return ()

    def end(self) -> Iterator[Fault]:
        for rank, first in self._first.items():
            self.checked = True
            if found := self._problem(rank, first, self._last[rank]):
                yield self.fault(first, [rank], *found)

    def _problem(self, rank: int, first: Snapshot, last: Snapshot) -> tuple[str, str] | None:
        held = [name for name, role in last.roles.items() if role.held]
        moves = max((self._moves[_owned(rank, last, name)] for name in held), default=0)
        if not moves:
            is_used = last.has_masters or bool(self._used[rank].intersection(held))
            is_used |= not _has_others(first) and any(role.idle for role in last.roles.values())
            advice = self._why_still(first, last, held) if is_used else None
            return ("the optimizer's steps change no weight", advice) if advice else None
        if moves > 1 and not any(Key(WEIGHT, name) in self._changed for name in held):
            what = "each step's update is undone before the next step"
            return what, "Look for a load_state_dict or a copy in the loop that goes the wrong way."
        copies = [key for key in last.marks if key.kind == WORKING]
        copies += [Key(WEIGHT, name) for name, role in last.roles.items() if role.orphan and not role.claimed]
        had_to_change = any(Key(ROUNDED, name) in self._changed for name in held)
        if copies and had_to_change and not self._changed.intersection(copies):
            what = "the optimizer updates master copies, but the model's own weights never change"
            return what, "Copy the masters back into the model after each step."
        return None

    def _why_still(self, first: Snapshot, last: Snapshot, held: list[str]) -> str | None:
        gradients = [mark for name in held if (mark := last.marks.get(Key(GRADIENT, name)))]
        rates = [[group.get("lr", 1) for group in each.settings] for each in (first, last)]
        # Beside other optimizers, one may have a loss whose weight is still 0, as a GAN's critic does at
        # first. Or it holds only a bias before a norm, whose gradient is noise.
        is_zero = not any(mark.norm for mark in gradients)
        may_rest = _has_others(first) and (is_zero or len(held) == 1)
        if not gradients or (self._steps > 1 and is_zero and not may_rest):
            return (
                "Their gradients are None or zero at the step. Look for a zero_grad() between backward() and "
                "step(), a loss that is detached, or a wrapper that keeps them elsewhere, as Megatron's DDP "
                "does in main_grad."
            )
        if self._steps == 1 or rates[0] != rates[1]:  # a warm-up may begin with steps too small to show
            return None
        if not any(rates[1]):
            return "The learning rate stays at 0. Look for a warm-up whose scheduler is never stepped."
        if may_rest or not all(math.isfinite(mark.norm) for mark in gradients):
            return None  # a fused optimizer skips steps while a loss scaler settles
        return "The updates are too small for the weights' dtype. Keep a master copy in float32."
