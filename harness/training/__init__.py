"""One model of training behind the audit, `diff` and the checks.

`rank/` takes a `snapshot` of each optimizer step, with no collective. From the snapshots, `layout` works out
who replicates what, and the `auditor` applies the `rules`. `record/` keeps the values on disk. `diff` and
`checks/` hold them to those of another run with `compare`. The judging needs no torch.
"""

from pathlib import Path
from typing import NamedTuple

MOST_STEPS = 1000  # of a record


class Request(NamedTuple):
    """For a record."""

    path: Path
    steps: int | None
    size: int

    @property
    def size_limit(self) -> str:
        return f"{self.size:,} bytes"
