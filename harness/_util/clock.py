"""The real clock. The harness runs beside tests that mock or freeze the `time` module."""

import time
from collections.abc import Callable
from functools import partial

# Wrapped, because freezegun also replaces the functions wherever a module has imported them.
_wall: Callable[[], float] = partial(time.time)
monotonic: Callable[[], float] = partial(time.monotonic)
sleep: Callable[[float], None] = partial(time.sleep)
_shift = 0.0


def now() -> float:
    return _wall() + _shift


def shift(seconds: float) -> None:
    """Nodes' clocks differ, and the order of their ranks' failures decides the blame."""
    global _shift
    _shift += seconds
