"""The words for a call that the tap and the judge share."""

from typing import Any

Terms = tuple[tuple[str, Any], ...]  # what every member must agree on, by name
Splits = tuple[tuple[int, ...], tuple[int, ...]]  # elements sent to, and expected from, each member
POINT_TO_POINT = ("send", "recv")
