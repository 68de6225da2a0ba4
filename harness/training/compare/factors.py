"""Finds gradients that are multiples of those of another run, which rounding and other inputs cannot give."""

import math
from collections.abc import Iterable, Mapping
from statistics import median

import numpy as np

from harness.training.compare.measure import Fit, distance, fit, largest, length, size_of
from harness.training.compare.rounding import Allowance
from harness.training.keys import Key
from harness.training.pieces import Array
from harness.training.update import Update

_FEWEST = 8  # different values, for a common factor to be no chance
_CLEAN = 1 / 64  # of a factor's distance from 1, what it may leave unexplained
_FAINT = 1e-3  # of the whole gradient: a smaller one may be all noise, as a bias before a norm has


def _are_telling(arrays: Iterable[Array]) -> bool:
    return sum(len(np.unique(each.reshape(-1)[:4096])) for each in arrays) >= _FEWEST


def common_factor(found: Mapping[Key, Array], expected: Mapping[Key, Array]) -> Fit | None:
    """That of the median gradient. It shows well inside the rounding of any one of them."""
    fits = [each for key in _strong(expected) if key in found and (each := fit(found[key], expected[key]))]
    return Fit(*map(median, zip(*fits, strict=True))) if fits else None


def name_factor(found: Array, due: Array, tolerance: float, counts: Mapping[str, int]) -> str:
    """A sentence, if `found` is a multiple of what is `due`. It says which of the `counts` give that."""
    if due.dtype.kind != "f" or size_of(due) <= tolerance or not np.isfinite(found).all():
        return ""

    def fits(factor: float) -> bool:
        return largest(distance(found, factor * due.astype(np.float64))) <= tolerance * max(1, factor)

    if fits(1):  # the replica that `found` was taken from is right
        return ""
    if (multiple := fit(found, due)) is None:
        return "" if found.any() else " It is all zeros."
    factors: dict[str, float] = {name: count for name, count in counts.items() if count > 1}
    factors |= {f"the square root of {name}": math.sqrt(count) for name, count in factors.items()}
    factors |= {f"one over {name}": 1 / factor for name, factor in factors.items()}
    nearest = min([0, *factors.values()], key=lambda factor: abs(factor - multiple.ratio))
    if nearest and fits(nearest):
        names = " and ".join(name for name, factor in factors.items() if math.isclose(factor, nearest))
        return f" It is {nearest:.4g} times as large, which is {names}."
    return f" It is {multiple.ratio:.4g} times as large." if due.size > 1 and fits(multiple.ratio) else ""


def _strong(gradients: Mapping[Key, Array]) -> list[Key]:
    sizes = {key: length(values) for key, values in gradients.items()}
    whole = math.hypot(*sizes.values())
    return [key for key in sizes if sizes[key] > _FAINT * whole]


class Factors:
    def __init__(self, first: Update, second: Update, keys: list[Key], allowance: Allowance) -> None:
        self._a, self._b, self._allowance = first, second, allowance
        self._fits = {key: found for key in keys if (found := fit(second.tensors[key], first.tensors[key]))}
        self.strong = _strong({key: first.tensors[key] for key in self._fits})

    def of_all(self) -> float | None:
        """One that most parameters agree on."""
        expected = {key: self._a.tensors[key] for key in self.strong}
        if not _are_telling(expected.values()) or not (common := common_factor(self._b.tensors, expected)):
            return None
        fits = {key.name: self._fits[key] for key in self.strong}
        ratio, left = common
        off = abs(ratio - 1)
        agree = [
            name
            for name, each in fits.items()
            if abs(each.ratio - ratio) <= min(off / 2, self._allowance.share(name) * abs(ratio))
            and each.left <= 2 * self._allowance.share(name)
        ]
        is_beyond = off > self._allowance.factor(is_clean=left <= _CLEAN * off) + left / 4
        return ratio if is_beyond and len(agree) > 0.8 * len(fits) else None

    def of_each(self, beyond: Iterable[Key]) -> dict[Key, float]:
        """They show even in a gradient that is too small to be `beyond` rounding in other ways."""
        found, known = {}, set(beyond)
        for key, (ratio, left) in self._fits.items():
            smooth, off = self._allowance.smooth(key.name), abs(ratio - 1)
            is_clean = left <= min(smooth, _CLEAN * off) or (left <= smooth and off > 0.25)
            if is_clean and off > 2 * smooth and (key in known or _are_telling([self._a.tensors[key]])):
                found[key] = ratio
        return found

    def of_ranks(self) -> dict[int, float]:
        """If ranks hold different parts, each of which has a factor of its own."""
        share = max((self._allowance.share(key.name) for key in self.strong), default=0)
        for own, other, power in (self._b, self._a, 1), (self._a, self._b, -1):
            fits = []
            for rank in own.facts:
                keys = [key for key in self.strong if rank in own.pieces[key] and key not in own.others]
                if pieces := {key: own.pieces[key][rank] for key in keys}:
                    found = np.concatenate([pieces[key].values.ravel() for key in keys])
                    due = np.concatenate([pieces[key].within(other.tensors[key]).ravel() for key in keys])
                    fits.append((rank, fit(found, due)))
            ratios = {rank: each.ratio**power for rank, each in fits if each and each.ratio > 0}
            is_clean = all(each.left <= share for _, each in fits if each)
            if ratios and is_clean and max(ratios.values()) > (1 + share) * min(ratios.values()):
                return ratios
        return {}
