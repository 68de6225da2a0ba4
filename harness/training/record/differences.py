"""Finds what differs between two runs at a step of one optimizer, causes before their effects."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from harness._util.wording import name_ranks
from harness.training.measure import distance, length, ratio_of, times_as_large, unequal_values
from harness.training.pieces import GRADIENT, STATE, UPDATED, WEIGHT, Array, Key, name_setting
from harness.training.record import causes
from harness.training.record.reading import Update
from harness.training.record.rounding import FINEST, Allowance, epsilon_of, finite

_FEWEST = 8  # values, for a common factor to be no chance


class Difference(NamedTuple):
    what: str
    parameter: str | None
    fact: str
    cause: str


def _gap(first: Array, second: Array) -> float:
    both_nan = np.isnan(first) & np.isnan(second)  # as at a step that a loss scaler skips
    return length(np.where(both_nan, 0, distance(second, first)))


class Lane:
    """Follows one optimizer through both records."""

    def __init__(self, resumed: bool) -> None:
        self.allowance, self.identical = Allowance(), True
        self._resumed, self._is_first = resumed, True
        self._apart: dict[str, float] = {}  # how far each weight was apart after the last update

    def differences(self, first: Update, second: Update) -> Iterator[Difference]:
        self._a, self._b = first, second
        self._keys = [key for key in first.tensors if key in second.tensors]
        yield from self._misfits(WEIGHT)
        self.identical &= all(a.tobytes() == b.tobytes() for key in self._keys for a, b in self._pairs(key))
        yield from self._weights()
        self.allowance.begin(
            {key.name: (first.tensors[key], second.tensors[key]) for key in self._of(WEIGHT)},
            [first.tensors[key] for key in self._of(GRADIENT)],
            max(first.epsilon, second.epsilon),
            any(facts["kinks"] for update in (first, second) for facts in update.facts.values()),
        )
        yield from self._misfits(GRADIENT)
        yield from self._gradients()
        yield from self._state(counts=True)  # an optimizer that was not loaded has other settings too
        yield from self._settings()
        yield from self._misfits(STATE)
        yield from self._state(counts=False)
        yield from self._misfits(UPDATED)
        yield from self._updates()
        self._is_first = False

    def _of(self, kind: str) -> list[Key]:
        return [key for key in self._keys if key.kind.startswith(kind)]

    def _pairs(self, key: Key) -> list[tuple[Array, Array]]:
        ranks = {*self._a.others.get(key, ()), *self._b.others.get(key, ())}
        return [(self._a.on(rank, key), self._b.on(rank, key)) for rank in [None, *sorted(ranks)]]

    def _beyond(self, key: Key, allowed: float) -> str | None:
        gap = max(_gap(a, b) for a, b in self._pairs(key))
        return self._fact(key, gap, allowed) if gap > allowed else None

    def _fact(self, key: Key, gap: float, allowed: float) -> str:
        a, b = max(self._pairs(key), key=lambda pair: _gap(*pair))
        return (
            f"{key} has norm {length(a):.6g} in {self._a.record} and {length(b):.6g} in {self._b.record}. "
            f"They are {gap:.3g} apart, and rounding explains {allowed:.2g}."
        )

    def _misfits(self, kind: str) -> Iterator[Difference]:
        cause = {
            WEIGHT: "The runs train different models, or name their parameters differently.",
            STATE: "The runs have different optimizers, or one has lost its state.",
        }.get(kind, "In one run it is frozen or unused, or the optimizer does not hold it.")
        for one, other in (self._a, self._b), (self._b, self._a):
            for key in (key for key in one.tensors if key.kind.startswith(kind)):
                if key not in other.tensors:
                    if kind in (WEIGHT, UPDATED) or one.tensors[key].any():  # zeros stand for nothing
                        yield Difference(f"{key} is missing", key.name, f"Only {one.record} has it.", cause)
                elif shapes := [(a.shape, b.shape) for a, b in self._pairs(key) if a.shape != b.shape]:
                    yield Difference(f"{key} has another shape", key.name, self._both(*shapes[0]), cause)
                elif key in one.unequal and key not in other.unequal:
                    fact = f"In {one.record}, {name_ranks(one.unequal[key])} and the rest do not agree."
                    yield Difference(f"replicas of {key} differ", key.name, fact, "Run it with --audit.")

    def _both(self, first: object, second: object, subject: str = "It") -> str:
        return f"{subject} is {first} in {self._a.record} and {second} in {self._b.record}."

    def _epsilon(self, key: Key) -> float:
        return max(epsilon_of(update.dtypes[key]) for update in (self._a, self._b))

    def _weights(self) -> Iterator[Difference]:
        if not self._is_first:
            cause = (
                "They agreed after the last update, so something other than this optimizer has changed them."
            )
        elif self._resumed:
            cause = (
                "The checkpoint did not bring them back, or it was saved at another step: see --from-step."
            )
        else:
            cause = "The runs start from different weights. Build the model from one seed in both."
        for key in self._of(WEIGHT):
            if key.name in self._apart or self._is_first:
                allowed = 2 * self._apart.get(key.name, 0) + FINEST * length(finite(self._a.tensors[key]))
                # Another optimizer may have had its turn already.
                is_ours = Key(UPDATED, key.name) in self._a.tensors or self._a.is_first_of_step
                if is_ours and (fact := self._beyond(key, allowed)):
                    yield Difference("the weights differ", key.name, fact, cause)

    def _gradients(self) -> Iterator[Difference]:
        keys = self._of(GRADIENT)
        ratios = {key: ratio for key in keys if (ratio := self._common_factor(key)) is not None}
        facts = {}
        for key in keys:
            a, b = self._a.tensors[key], self._b.tensors[key]
            if fact := self._beyond(key, self.allowance.gradient(key.name, a)):
                facts[key] = fact
            elif key in ratios:
                facts[key] = self._fact(key, _gap(a, b), self.allowance.smooth * length(a))
            self.allowance.accept(key.name, a, b)
        if not facts:
            return
        key = next(iter(ratios or facts))
        if ratios and all(self._is_multiple(each, ratios[key]) for each in facts):
            is_all = len(facts) > 1 and all(self._is_multiple(each, ratios[key]) for each in keys)
            subject = "the gradients are" if is_all else f"{key} is"
            what = f"{subject} {times_as_large(ratios[key], min(self.allowance.smooth, 0.02))}"
            yield Difference(what, key.name, facts[key], causes.why_scaled(ratios[key], self._a, self._b))
        cause, advice = causes.why_gradients_differ(self._a, self._b, self._resumed)
        what = f"{cause}, so the gradients differ" if cause else "the gradients differ"
        yield Difference(what, key.name, facts[key], advice)

    def _common_factor(self, key: Key) -> float | None:
        """A factor shows even in a gradient that is too small to tell from rounding in other ways."""
        a, b = self._a.tensors[key], self._b.tensors[key]
        if a.dtype.kind != "f" or not (a.any() and b.any() and np.isfinite(a).all() and np.isfinite(b).all()):
            return None
        ratio, smooth = ratio_of(b, a), self.allowance.smooth
        left = length(b - ratio * a.astype(np.float64)) / length(b)
        stands_out = len(np.unique(a)) >= _FEWEST or _gap(a, b) > self.allowance.gradient(key.name, a)
        is_clean = left <= min(smooth, abs(ratio - 1) / 64) or (left <= smooth and abs(ratio - 1) > 0.25)
        return ratio if stands_out and is_clean and abs(ratio - 1) > 2 * smooth else None

    def _is_multiple(self, key: Key, ratio: float) -> bool:
        a, b = self._a.tensors[key], self._b.tensors[key]
        return _gap(a * ratio, b) <= self.allowance.gradient(key.name, a) * max(1, abs(ratio))

    def _settings(self) -> Iterator[Difference]:
        for name, rank, a, b in self._a.settings_beside(self._b):
            for setting in unequal_values(b, {each: a[each] for each in a if each in b}):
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
                fact = self._both(*values, f"For {name}{f' on rank {rank}' * bool(rank)} it")
                yield Difference(f"{name_setting(setting)} differs", name, fact, cause)

    def _state(self, counts: bool) -> Iterator[Difference]:
        cause = (
            "It was not saved and loaded, or not all of it."
            if self._resumed and self._is_first
            else "The gradients agree, so look for state that is reset, or for steps that only one run takes."
        )
        for key in self._of(STATE):
            a, b = self._a.tensors[key], self._b.tensors[key]
            if counts and key.kind == f"{STATE}step":
                if pairs := [(a, b) for a, b in self._pairs(key) if not np.array_equal(a, b)]:
                    fact = self._both(f"{pairs[0][0].max():g}", f"{pairs[0][1].max():g}", str(key))
                    yield Difference("the optimizer's state differs", key.name, fact, cause)
            elif not counts and a.shape == b.shape:
                allowed = self.allowance.state(key, a, self._epsilon(key))
                if beyond := self._beyond(key, allowed):
                    yield Difference("the optimizer's state differs", key.name, beyond, cause)

    def _updates(self) -> Iterator[Difference]:
        coarse = any("ns_steps" in a for _, _, a, _ in self._a.settings_beside(self._b))
        for key in self._of(UPDATED):
            before, after = self._pairs(Key(WEIGHT, key.name))[0], self._a.tensors[key]
            allowed = self.allowance.update(key.name, finite(after) - finite(before[0]), coarse)
            allowed += 1.1 * max(_gap(*pair) for pair in self._pairs(Key(WEIGHT, key.name)))
            allowed += 2 * self._epsilon(key) * length(finite(after))
            if fact := self._beyond(key, allowed):
                cause = "The gradients and the settings agree, so the optimizers work differently."
                kinds = [next(iter(each.facts.values()))["optimizer"] for each in (self._a, self._b)]
                cause += f" {self._both(kinds[0], kinds[1], 'The class')}" * (kinds[0] != kinds[1])
                yield Difference("the update differs", key.name, fact, cause)
            self._apart[key.name] = max(_gap(*pair) for pair in self._pairs(key))
