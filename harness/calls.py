"""The words for a call that the tap and the judge share."""

from typing import Any

Terms = tuple[tuple[str, Any], ...]  # what every member must agree on, by name
Splits = tuple[tuple[int, ...], tuple[int, ...]]  # elements sent to, and expected from, each member
POINT_TO_POINT = ("send", "recv")
ROW_MAJOR = "row-major"
GAPS = "with gaps"  # a memory order that gloo gets wrong, even if every rank has it


def group_label(description: str | None) -> str:
    """DeviceMesh describes the group of an axis as `mesh_<axis>`."""
    if description in (None, "", "undefined"):
        return "group"
    return (
        "world" if description in ("default_pg", "mesh_default") else str(description).removeprefix("mesh_")
    )
