"""Finds what differs between two runs at one update, causes before their effects."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from harness._util.wording import listed, name_ranks
from harness.training.compare import causes
from harness.training.compare.factors import Factors
from harness.training.compare.measure import distance, length, times_as_large
from harness.training.compare.pair import Pair
from harness.training.compare.rounding import FINEST, Allowance, epsilon_of, finite
from harness.training.keys import (
    BUFFER,
    GRADIENT,
    OUTSIDE,
    STATE,
    UPDATED,
    WEIGHT,
    Key,
    comparable,
    name_setting,
)
from harness.training.pieces import Array
from harness.training.record.reading import Record
from harness.training.update import Update

_SLACK = 0.02  # within which a factor is called by a whole number


class Difference(NamedTuple):
    what: str
    parameter: str | None
    fact: str
    cause: str


def _gap(first: Array, second: Array) -> float:
    return length(distance(second, first))


def weights_apart(first: Record, second: Record) -> dict[int, float]:
    """How far the second's first weights are from those that each step of the first begins with."""
    tensors = second.updates(1, as_one=True)[0].tensors
    start = {key.name: tensors[Key(WEIGHT, key.name)] for key in tensors if key.kind == UPDATED}
    gaps = {}
    for step in range(1, first.steps + 1):
        tensors = first.updates(step, as_one=True)[0].tensors
        for kind, number in [(WEIGHT, step), *([(UPDATED, step + 1)] if step == first.steps else [])]:
            pairs = [(tensors[key], start[name]) for name in start if (key := Key(kind, name)) in tensors]
            if found := [_gap(a, b) for a, b in pairs if a.shape == b.shape]:
                gaps[number] = math.hypot(*found)
    return gaps


def _matters(update: Update, key: Key) -> bool:
    """Whether a run that lacks it trains differently. Zeros stand for nothing, as does an update of none."""
    if key.kind == UPDATED:
        return not np.array_equal(update.tensors[key], update.tensors[Key(WEIGHT, key.name)])
    return Key(UPDATED, key.name) in update.tensors if key.kind == WEIGHT else bool(update.tensors[key].any())


class Comparer:
    """Follows two records, update by update."""

    def __init__(self, resumed: bool) -> None:
        self.allowance, self.identical = Allowance(), True
        self.not_finite: str | None = None  # a weight of which both runs have made NaN
        self._resumed, self._seen = resumed, set[str]()

    def differences(self, first: Update, second: Update) -> Iterator[Difference]:
        self._a, self._b, self._pair = first, second, Pair(first, second, length)
        yield from self._misfits(WEIGHT)
        self.allowance.begin(first, second)
        yield from self._weights()
        yield from self._misfits(GRADIENT)
        yield from self._gradients()
        yield from self._state(counts=True)  # an optimizer that was not loaded has other settings too
        yield from self._settings()
        yield from self._misfits(STATE)
        yield from self._state(counts=False)
        yield from self._buffers()
        yield from self._copies()
        yield from self._misfits(UPDATED)
        yield from self._updates()
        compared = (key for key in first.tensors if key in second.tensors and key.kind != OUTSIDE)
        self.identical &= all(
            a.tobytes() == b.tobytes() for key in compared for a, b in self._pair.sides(key)
        )
        self._seen.update(key.name for key in self._pair.shared(WEIGHT))

    def _misfits(self, kind: str) -> Iterator[Difference]:
        cause = {
            WEIGHT: "The runs train other models or name them otherwise, or one skips a step.",
            STATE: "The runs have different optimizers, or one has lost its state.",
        }.get(kind, "In one run it is frozen or unused, or the optimizer does not hold it.")
        for key in self._pair.keys(kind):
            one, other = (self._a, self._b) if key in self._a.tensors else (self._b, self._a)
            if fact := self._pair.missing(key):
                if _matters(one, key) and not other.may_lack:
                    yield Difference(f"{key} is missing", key.name, fact, cause)
            elif fact := self._pair.misshapen(key):
                yield Difference(f"{key} has another shape", key.name, fact, cause)
            elif len(uneven := [each for each in (one, other) if key in each.unequal]) == 1:
                fact = (
                    f"In {uneven[0].record}, {name_ranks(uneven[0].unequal[key])} and the rest do not agree."
                )
                yield Difference(f"replicas of {key} differ", key.name, fact, "Run it with --audit.")

    def _both(self, first: object, second: object, subject: str = "It") -> str:
        return f"{subject} is {first} in {self._a.record} and {second} in {self._b.record}."

    def _epsilon(self, key: Key) -> float:
        return max(epsilon_of(update.dtype(key)) for update in (self._a, self._b))

    def _weights(self) -> Iterator[Difference]:
        for key in self._pair.shared(WEIGHT):
            values, apart = self._a.tensors[key], self.allowance.apart.get(key.name)
            if Key(UPDATED, key.name) not in self._a.tensors and not self._a.is_first_of_step:
                continue  # its own optimizer may have had its turn already
            allowed = 2 * (apart or 0) + FINEST * length(finite(values))
            if key.name in self._seen:
                cause = "They agreed at the last step, so something other than an optimizer has changed them."
                if apart is None:
                    allowed = self.allowance.follower(values, self._epsilon(key), from_forward=False)
            elif self._resumed:
                cause = "The checkpoint did not bring them back, or is of another step: see --from-step."
            else:
                cause = "The runs start from different weights. Build the model from one seed in both."
            if fact := self._pair.beyond(key, allowed):
                yield Difference("the weights differ", key.name, fact, cause)

    def _buffers(self) -> Iterator[Difference]:
        cause = "Look for a layer that keeps statistics of each rank's own samples, or one in another mode."
        if self._resumed:
            cause = "The checkpoint did not bring it back. Save each rank's buffers with the weights."
        for key in self._pair.shared(BUFFER):
            if fact := self._pair.misshapen(key):
                yield Difference(f"{key} has another shape", key.name, fact, cause)
            allowed = self.allowance.follower(self._a.tensors[key], self._epsilon(key), from_forward=True)
            if fact := self._pair.beyond(key, allowed):
                yield Difference(f"{key} differs", key.name, fact, cause)

    def _copies(self) -> Iterator[Difference]:
        """A record has one only at steps before which it changed, and numbers several in its own way."""
        cause = "Look at how an EMA or a target network is made, and when it is updated."
        if self._resumed:
            cause = "An EMA or a target network was not saved and loaded, or not its count of steps."
        theirs = defaultdict(list)
        for key, values in self._b.of(OUTSIDE).items():
            theirs[key.name.partition(" #")[0], values.shape].append(values)
        for key in self._pair.shared(OUTSIDE):
            name, values = key.name.partition(" #")[0], self._a.tensors[key]
            if found := theirs.get((name, values.shape)):
                gap = min(_gap(values, each) for each in found)
                allowed = self.allowance.follower(values, self._epsilon(key), from_forward=False)
                self.identical &= not gap
                if gap > allowed:
                    fact = f"The two are {gap:.3g} apart, and rounding explains {allowed:.2g}."
                    yield Difference(f"{Key(OUTSIDE, name)} differs", name, fact, cause)

    def _gradients(self) -> Iterator[Difference]:
        first, second, keys, beyond = self._a, self._b, self._pair.shared(GRADIENT), {}
        for key in keys:
            if fact := self._pair.beyond(key, self.allowance.gradient(key.name, first.tensors[key])):
                beyond[key] = fact
            self.allowance.accept_gradient(key.name, first.tensors[key], second.tensors[key])
        yield from self._multiples(Factors(first, second, keys, self.allowance), beyond)
        for key, fact in beyond.items():
            cause, advice = causes.why_gradients_differ(first, second, self._resumed)
            if not cause and first.ranks == second.ranks:
                yield from self._buffers()
            yield Difference(
                f"{cause}, so the gradients differ" if cause else "the gradients differ",
                key.name,
                fact,
                advice,
            )

    def _multiples(self, factors: Factors, beyond: dict[Key, str]) -> Iterator[Difference]:
        if beyond and (by_rank := factors.of_ranks()):
            sizes = [f"{ratio:.4g} times as large on rank {rank}" for rank, ratio in by_rank.items()]
            fact = f"They are {listed(sizes)}."
            what = "each rank's part of the gradients has a factor of its own"
            yield Difference(what, next(iter(beyond)).name, fact, causes.CLIPPED_BY_RANK)
        if ratio := factors.of_all():
            yield self._scaled("the gradients are", factors.strong[0], ratio)
        if (each := factors.of_each(beyond)) and all(key in each for key in beyond if key in factors.strong):
            key, ratio = next(iter(each.items()))
            scaled = self._scaled(f"{key} is", key, ratio)
            are_alike = all(
                math.isclose(other, ratio, rel_tol=self.allowance.share(key.name)) for other in each.values()
            )
            yield scaled if are_alike else scaled._replace(cause=causes.CLIPPED_BY_PARAMETER)

    def _scaled(self, subject: str, key: Key, ratio: float) -> Difference:
        what = f"{subject} {times_as_large(ratio, min(self.allowance.smooth(key.name), _SLACK))}"
        fact = self._pair.fact(key, self.allowance.factor(is_clean=True) * length(self._a.tensors[key]))
        return Difference(what, key.name, fact, causes.why_scaled(ratio, self._a, self._b))

    def _settings(self) -> Iterator[Difference]:
        for name, rank, a, b in self._a.settings_beside(self._b):
            for setting in (each for each in a if each in b and comparable(a[each]) != comparable(b[each])):
                values = a[setting], b[setting]
                if all(type(value) is float for value in values) and math.isclose(*values, rel_tol=1e-6):
                    self.identical = False
                    continue
                cause = "Look at how the optimizer and its groups are made."
                if setting.endswith("lr"):
                    cause = "Look for a scheduler that " + (
                        "was not saved and loaded."
                        if self._resumed
                        else "is stepped at another pace, or a rate that depends on the number of ranks."
                    )
                fact = self._both(*values, f"For {name} on rank {rank} it" if rank else f"For {name} it")
                yield Difference(f"{name_setting(setting)} differs", name, fact, cause)

    def _state(self, counts: bool) -> Iterator[Difference]:
        for key in self._pair.shared(STATE):
            cause = (
                "The gradients agree, so look for state that is reset, or for steps that only one run takes."
            )
            if self._resumed and key.name not in self._seen:
                cause = "It was not saved and loaded, or not all of it."
            if (key.kind == f"{STATE}step") == counts and not self._pair.misshapen(key):
                allowed = 0 if counts else self.allowance.state(key, self._a.tensors[key], self._epsilon(key))
                if fact := self._pair.beyond(key, allowed):
                    yield Difference("the optimizer's state differs", key.name, fact, cause)

    def _updates(self) -> Iterator[Difference]:
        coarse = any("ns_steps" in a for _, _, a, _ in self._a.settings_beside(self._b))
        for key in self._pair.shared(UPDATED):
            before, after = self._a.tensors[Key(WEIGHT, key.name)], self._a.tensors[key]
            allowed = self.allowance.update(key.name, finite(after) - finite(before), coarse)
            allowed += 1.1 * self._pair.gap(Key(WEIGHT, key.name))
            allowed += 2 * self._epsilon(key) * length(finite(after))
            if fact := self._pair.beyond(key, allowed):
                cause = "The gradients and the settings agree, so the optimizers work differently."
                kinds = [next(iter(each.facts.values()))["optimizer"] for each in (self._a, self._b)]
                if kinds[0] != kinds[1]:
                    cause += f" {self._both(kinds[0], kinds[1], 'The class')}"
                yield Difference("the update differs", key.name, fact, cause)
            self.allowance.accept_update(key.name, after, self._b.tensors[key], self._pair.gap(key))
            if any(np.isnan(a).any() for a, _ in self._pair.sides(key)):
                self.not_finite = self.not_finite or key.name
