"""How far rounding alone may have parted two runs.

Each run goes on from its own weights, so differences build up, and Adam magnifies them where a gradient
is nearly 0. The allowances therefore grow with the differences that earlier steps have been allowed.
"""

import math
from collections import defaultdict

import numpy as np

from harness.training.measure import length
from harness.training.pieces import Array

FINEST = 2.0**-13  # a thousand float32 roundings, for long sums that are taken in another order
KINK = 2.0**-7  # for the few activations that a rounding tips over a corner, such as ReLU's
TOO_LOOSE = 0.5

_EPSILONS = {"torch.bfloat16": 2.0**-7, "torch.float16": 2.0**-10}
_SMALL = 1 / 16  # of the whole gradient: a smaller one has the rounding errors of the terms that cancel in it
_SENSITIVITY = 32  # of a gradient to the weights


def epsilon_of(dtype: str) -> float:
    return _EPSILONS.get(dtype, 2.0**-23)


def finite(values: Array) -> Array:
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


class Allowance:
    """For one optimizer's parameters. Each answer is a bound on the 2-norm of a difference."""

    def __init__(self) -> None:
        self._steps, self._whole = 0, 0.0
        self._peaks: dict[object, float] = defaultdict(float)
        self._shares: dict[str, float] = defaultdict(float)  # of a gradient, the most that has differed
        self._gaps: dict[str, Array] = {}  # for each element of a gradient, the most that it has differed
        self._sizes: dict[str, Array] = {}  # and the most that it has been
        self.unit = self.drift = self._kink = 0.0

    def begin(
        self, weights: dict[str, tuple[Array, Array]], gradients: list[Array], epsilon: float, kinks: bool
    ) -> None:
        self._steps += 1
        self._whole = max(self._whole, math.hypot(*(length(finite(each)) for each in gradients)))
        self.unit = max(FINEST, 8 * epsilon)
        # A weight counts as much as its gradient, so one that has no effect on the loss may wander.
        known = [(*weights[name], sizes) for name, sizes in self._sizes.items() if name in weights]
        known = [(finite(a), finite(b), sizes) for a, b, sizes in known if a.shape == sizes.shape]
        apart = math.hypot(*(length((a - b) * sizes) for a, b, sizes in known))
        self.drift = apart and apart / math.hypot(apart, *(length(a * sizes) for a, _, sizes in known))
        self._kink = kinks * (KINK + 2 * math.sqrt(self.drift))

    @property
    def smooth(self) -> float:
        """The share of a gradient that may differ, kinks aside."""
        return self.unit + _SENSITIVITY * self.drift

    @property
    def share(self) -> float:
        return self.smooth + self._kink

    def gradient(self, name: str, values: Array) -> float:
        peak = self._peak(name, length(finite(values)))
        return self.share * peak + self.smooth * _SMALL * self._whole

    def accept(self, name: str, first: Array, second: Array) -> None:
        """These two gradients have passed."""
        first, second = finite(first), finite(second)
        gaps, sizes = np.abs(first - second), np.maximum(np.abs(first), np.abs(second))
        self._shares[name] = max(self._shares[name], length(gaps) / (length(sizes) or 1))
        for kept, new in (self._gaps, gaps), (self._sizes, sizes):
            kept[name] = (
                np.maximum(kept[name], new) if name in kept and kept[name].shape == new.shape else new
            )

    def state(self, key: tuple[str, str], values: Array, epsilon: float) -> float:
        share = FINEST + 4 * epsilon + 8 * (self._shares[key[1]] + self.drift)
        return share * self._peak(key, length(finite(values)))

    def update(self, name: str, change: Array, coarse: bool) -> float:
        """A `coarse` optimizer works in bfloat16, as Muon does."""
        stride = self._peak((name,), float(np.abs(finite(change)).max(initial=0)))
        allowed = FINEST * length(finite(change))
        if (gaps := self._gaps.get(name)) is None or not gaps.any():
            return allowed
        shares = length(gaps / np.where(gaps > 0, self._sizes[name], 1))
        flips = math.sqrt(change.size // 10_000)  # an optimizer may take the sign of what is nearly 0
        allowed += stride * (8 * math.sqrt(self._steps) * shares + 2 * flips)
        return allowed + coarse * length(finite(change)) / 8

    def _peak(self, key: object, size: float) -> float:
        self._peaks[key] = max(self._peaks[key], size)
        return self._peaks[key]
