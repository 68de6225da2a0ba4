"""The words for a call that the tap and the judge share."""

from collections.abc import Iterable, Sequence
from typing import Any

Terms = tuple[tuple[str, Any], ...]  # what every member must agree on, by name
Splits = tuple[tuple[int, ...], tuple[int, ...]]  # elements sent to, and expected from, each member
POINT_TO_POINT = ("send", "recv")
OWN_THREAD = "mesh-harness"  # the start of the names of the harness's threads
ROW_MAJOR = "row-major"
GAPS = "with gaps"  # a memory order that gloo gets wrong, even if every rank has it


def group_label(description: str | None) -> str:
    """DeviceMesh describes the group of an axis as `mesh_<axis>`."""
    if description in (None, "", "undefined"):
        return "group"
    return (
        "world" if description in ("default_pg", "mesh_default") else str(description).removeprefix("mesh_")
    )


def compact(members: Iterable[int]) -> Sequence[int]:
    """A mesh's groups are evenly spaced, and a range takes no longer to hash or search when it is long."""
    ordered = sorted(members)
    even = range(ordered[0], ordered[-1] + 1, ordered[1] - ordered[0] or 1 if len(ordered) > 1 else 1)
    return even if len(even) == len(ordered) and list(even) == ordered else tuple(ordered)
