"""What runs on a rank, beside the program."""

from collections.abc import Callable
from typing import Any

from harness._util import frames

frames.mark(__file__, frames.Role.OBSERVER)

PROBES: dict[str, Callable[[], Any]] = {}  # by rule, what it measures for itself after each step
