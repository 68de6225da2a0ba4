"""How far apart two tensors are. Records and the `assert_` checks both judge by these."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from harness.training.pieces import Array

_FRACTIONS = {2: "half", 3: "a third", 4: "a quarter", 8: "an eighth"}


def distance(found: Array, expected: Array) -> Array:
    """Elementwise. Equal infinities are no distance apart, and a NaN is infinitely far from everything."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(found.astype(np.result_type(found, np.float64)) - expected)
    return np.where(found == expected, 0.0, np.where(np.isnan(gap), np.inf, gap))


def size_of(values: Array) -> float:
    """Its largest finite value."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def length(values: Array) -> float:
    """Its 2-norm."""
    return float(np.sqrt(np.square(np.abs(values), dtype=np.float64).sum()))


def ratio_of(found: Array, expected: Array) -> float:
    """The multiple of `expected` that is nearest to `found`."""
    return float((found.astype(np.float64) * expected).sum() / np.square(expected, dtype=np.float64).sum())


def times_as_large(ratio: float, slack: float) -> str:
    """`a quarter as large`, or `1.37 times as large`. `slack` is how exactly the ratio is known."""
    if ratio > 0 and (whole := round(max(ratio, 1 / ratio))) > 1:
        if abs(ratio / whole - 1) <= slack:
            return "twice as large" if whole == 2 else f"{whole} times as large"
        if abs(ratio * whole - 1) <= slack:
            return f"{_FRACTIONS.get(whole, f'1/{whole}')} as large"
    return f"{ratio:.5g} times as large"


def unequal_values(found: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[str]:
    """The names in `expected` that have another value in `found`, such as an optimizer's settings."""
    return (name for name, value in expected.items() if comparable(found.get(name)) != comparable(value))


def comparable(value: object) -> str:
    """1 is 1.0, and a NaN is itself."""
    return repr(float(value) if type(value) is int and abs(value) < 2**53 else value)
