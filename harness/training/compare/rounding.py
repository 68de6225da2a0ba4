"""How far rounding alone may have parted two runs.

Each run goes on from its own weights, so differences build up, and Adam magnifies them where a gradient
is nearly 0. The allowances therefore grow with the differences that earlier steps have been allowed.
"""

import math
from collections import defaultdict

import numpy as np

from harness.training.compare.measure import length
from harness.training.keys import GRADIENT, Key
from harness.training.pieces import Array
from harness.training.update import Update

FINEST = 2.0**-13  # a thousand float32 roundings, for long sums that are taken in another order
TOO_LOOSE = 0.5

_FLIPS = 2.0**-7  # for the few values that a rounding tips to the other side of an activation such as ReLU
_FLIP_RISK = 1e-3  # so many expected flips in a step count as none
_EPSILONS = {"torch.bfloat16": 2.0**-7, "torch.float16": 2.0**-10}
_FLOAT32 = 2.0**-23
_SMALL = 1 / 16  # of the whole gradient: a smaller one has the rounding errors of the terms that cancel in it
_SENSITIVITY = 32  # of a gradient to the weights


def epsilon_of(dtype: str) -> float:
    return _EPSILONS.get(dtype, _FLOAT32)


def finite(values: Array) -> Array:
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


def factor_allowed(epsilon: float) -> float:
    """How far from 1 a factor on all gradients may be. Only a few scalars on their way can give one."""
    return max(2 * FINEST, 3 * epsilon)


class Allowance:
    """Each answer is a bound on the 2-norm of a difference, or a share of a tensor's own norm."""

    def __init__(self) -> None:
        self._peaks: dict[object, float] = defaultdict(float)
        self._steps: dict[str, int] = defaultdict(int)
        self._shares: dict[str, float] = defaultdict(float)  # of a gradient, the most that has differed
        self._gaps: dict[str, Array] = {}  # for each element of a gradient, the most that it has differed
        self._sizes: dict[str, Array] = {}  # and the most that it has been
        self._drifts: dict[str, tuple[float, float]] = {}
        self._epsilons: dict[str, float] = {}
        self._flipped: set[str] = set()
        self._frozen_epsilon = self.drift = 0.0
        self.apart: dict[str, float] = {}  # how far each weight was apart after its last update

    def begin(self, first: Update, second: Update) -> None:
        gradients = {key.name: values for key, values in first.of(GRADIENT).items()}
        whole = math.hypot(*(length(finite(each)) for each in gradients.values()))
        for name in gradients:
            self._peak(("whole", name), whole)
        apart = math.hypot(*(gap for gap, _ in self._drifts.values()))
        self.drift = apart and apart / math.hypot(apart, *(size for _, size in self._drifts.values()))
        self._epsilons = {name: max(first.epsilons[name], second.epsilons[name]) for name in gradients}
        # A model that runs without gradients gives the same bits, unless it is given other batches.
        is_split_alike = first.total("calls") == second.total("calls") and first.ranks == second.ranks
        self._frozen_epsilon = 0.0 if is_split_alike else max(first.most("frozen"), second.most("frozen"))
        self._flipped = self._behind_flips(first, second)

    def _behind_flips(self, first: Update, second: Update) -> set[str]:
        """The gradients that a value may have reached from the other side of a non-smooth activation."""
        noise = 2 * max(_FLOAT32, self._frozen_epsilon, *self._epsilons.values()) + self.drift
        if max(first.total("switches"), second.total("switches")) * noise > _FLIP_RISK:
            return set(self._epsilons)
        if first.total("relus") == second.total("relus"):
            has_flipped = first.total("active") != second.total("active")
        else:
            has_flipped = max(first.total("relus"), second.total("relus")) * noise > _FLIP_RISK
        return first.non_smooth | second.non_smooth if has_flipped else set()

    def smooth(self, name: str) -> float:
        """The share of a gradient that may differ, flips aside."""
        epsilon = max(self._epsilons.get(name, 0), self._frozen_epsilon)
        return max(FINEST, 8 * epsilon) + _SENSITIVITY * self.drift

    def share(self, name: str) -> float:
        return self.smooth(name) + (_FLIPS + 2 * math.sqrt(self.drift) if name in self._flipped else 0)

    def factor(self, is_clean: bool) -> float:
        epsilon = max([0 if is_clean else self._frozen_epsilon, *self._epsilons.values()])
        return factor_allowed(epsilon) + 2 * _SENSITIVITY * self.drift

    @property
    def is_too_loose(self) -> bool:
        return any(self.share(name) > TOO_LOOSE for name in self._epsilons)

    def gradient(self, name: str, values: Array) -> float:
        peak = self._peak(name, length(finite(values)))
        return self.share(name) * peak + self.smooth(name) * _SMALL * self._peaks["whole", name]

    def accept_gradient(self, name: str, first: Array, second: Array) -> None:
        first, second = finite(first), finite(second)
        gaps, sizes = np.abs(first - second), np.maximum(np.abs(first), np.abs(second))
        self._shares[name] = max(self._shares[name], length(gaps) / (length(sizes) or 1))
        self._steps[name] += 1
        for kept, new in (self._gaps, gaps), (self._sizes, sizes):
            kept[name] = (
                np.maximum(kept[name], new) if name in kept and kept[name].shape == new.shape else new
            )

    def accept_update(self, name: str, first: Array, second: Array, gap: float) -> None:
        """A weight counts as much as its gradient, so one that has no effect on the loss may wander."""
        self.apart[name] = gap
        if (sizes := self._sizes.get(name)) is not None and sizes.shape == first.shape:
            self._drifts[name] = length(finite(first - second) * sizes), length(finite(first) * sizes)

    def state(self, key: Key, values: Array, epsilon: float) -> float:
        share = FINEST + 4 * epsilon + 8 * (self._shares[key.name] + self.drift)
        return share * self._peak(key, length(finite(values)))

    def update(self, name: str, change: Array, coarse: bool) -> float:
        """A `coarse` optimizer works in bfloat16, as Muon does."""
        stride = self._peak(("stride", name), float(np.abs(finite(change)).max(initial=0)))
        allowed = FINEST * length(finite(change))
        if (gaps := self._gaps.get(name)) is None or not gaps.any():
            return allowed
        shares = length(gaps / np.where(gaps > 0, self._sizes[name], 1))
        flips = math.sqrt(change.size // 10_000)  # an optimizer may take the sign of what is nearly 0
        allowed += stride * (8 * math.sqrt(self._steps[name]) * shares + 2 * flips)
        return allowed + (length(finite(change)) / 8 if coarse else 0)

    def follower(self, values: Array, epsilon: float, from_forward: bool) -> float:
        """For what no optimizer steps, but follows the weights or a forward pass: an EMA, or a buffer."""
        if values.dtype.kind not in "fc":
            return 0.0
        apart, size = self._peak("apart", math.hypot(*self.apart.values())), length(finite(values))
        share = max(map(self.smooth, self._epsilons), default=FINEST) if apart or from_forward else 0
        floor = share / 128 * math.sqrt(values.size) if from_forward else 0  # for a mean that is nearly 0
        return (share + 2 * epsilon) * size + 4 * apart + floor

    def _peak(self, key: object, size: float) -> float:
        self._peaks[key] = max(self._peaks[key], size)
        return self._peaks[key]
