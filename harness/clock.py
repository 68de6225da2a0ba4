"""The real clock. The harness runs beside tests that mock or freeze the `time` module."""

import time
from collections.abc import Callable
from functools import partial

# Wrapped, because freezegun also replaces the functions wherever a module has imported them.
now: Callable[[], float] = partial(time.time)
monotonic: Callable[[], float] = partial(time.monotonic)
sleep: Callable[[float], None] = partial(time.sleep)
