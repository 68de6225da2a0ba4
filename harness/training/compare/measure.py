"""How far apart two tensors are."""

from typing import NamedTuple

import numpy as np

from harness.training.pieces import Array

_FRACTIONS = {2: "half", 3: "a third", 4: "a quarter", 8: "an eighth"}


def distance(found: Array, expected: Array) -> Array:
    """Elementwise. Two NaNs agree, as at a step that a loss scaler skips. One is infinitely far."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(found.astype(np.result_type(found, np.float64)) - expected)
    if found.dtype.kind in "iu":  # float64 cannot tell large ones apart
        gap = np.maximum(gap, 1)
    agree = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return np.where(agree, 0.0, np.where(np.isnan(gap), np.inf, gap))


def largest(gaps: Array) -> float:
    return float(gaps.max(initial=0))


def size_of(values: Array) -> float:
    """Its largest finite value."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def length(values: Array) -> float:
    """Its 2-norm."""
    return float(np.sqrt(np.square(np.abs(values), dtype=np.float64).sum()))


class Fit(NamedTuple):
    ratio: float
    left: float  # the share of the found values that it leaves unexplained


def fit(found: Array, expected: Array) -> Fit | None:
    """The multiple of `expected` that is nearest to `found`, if both are finite and more than zeros."""
    if found.dtype.kind != "f" or not all(
        each.any() and np.isfinite(each).all() for each in (found, expected)
    ):
        return None
    due = expected.astype(np.float64)
    ratio = float((found * due).sum() / np.square(due).sum())
    return Fit(ratio, length(found - ratio * due) / length(found))


def times_as_large(ratio: float, slack: float) -> str:
    """`a quarter as large`, or `1.37 times as large`. `slack` is how exactly the ratio is known."""
    if ratio > 0 and (whole := round(max(ratio, 1 / ratio))) > 1:
        if abs(ratio / whole - 1) <= slack:
            return "twice as large" if whole == 2 else f"{whole} times as large"
        if abs(ratio * whole - 1) <= slack:
            return f"{_FRACTIONS.get(whole, f'1/{whole}')} as large"
    return f"{ratio:.5g} times as large"
