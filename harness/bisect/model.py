"""The values that the parts of a search hand to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

Verdict = Literal["good", "bad", "skip"]
# Where a revision lies: before the change that is sought, at or after it, or nobody can tell.
Side = Literal["old", "new", "skip"]
Status = Literal["found", "ambiguous", "older_than_fork", "wrong_ends", "wrong_probe", "untestable_end"]


class BisectError(Exception):
    """The search cannot be made as it was asked for."""


class Unavailable(Exception):
    """One revision cannot be checked out or installed."""


@dataclass(frozen=True)
class Outcome:
    """What one run of the probe says of a revision."""

    verdict: Verdict
    detail: str = ""  # the failure, or the reason to skip
    cause: Literal["wrong_probe", "other_failure", "unavailable"] | None = None
    passed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """All the runs at one revision."""

    revision: str
    outcome: Outcome
    runs: int
    failures: int
    seconds: float
    probe_seconds: float
    log: str
    torch_pin: str | None = None
    resumed: bool = False


@dataclass(frozen=True)
class Tree:
    """A revision on disk."""

    packages: Mapping[str, Path]  # import name -> the only folder that it may be imported from
    site: Path | None = None  # goes on the import path, for a release's metadata
    torch_pin: str | None = None


@dataclass(frozen=True)
class Revision:
    id: str  # the full hash, or the version
    subject: str | None = None
    files: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    status: Status
    fixed: bool
    good: Step
    bad: Step
    steps: list[Step]
    candidates: list[Revision] = field(default_factory=list)  # oldest first
    notes: list[str] = field(default_factory=list)
    torch: str | None = None  # the version that the probe ran on


class Walk(Protocol):
    """Chooses the revisions to test between two ends."""

    def next(self) -> str | None: ...

    def mark(self, revision: str, side: Side) -> None: ...

    def candidates(self) -> list[str]:
        """The revisions that may still be the first new one, oldest first. Empty if it precedes them all."""


class History(Protocol):
    """A package's commits or releases."""

    def resolve(self, name: str) -> str: ...

    def precedes(self, first: str, second: str) -> bool: ...

    def walk(self, old: str, new: str) -> Walk: ...

    def prepare(self, revision: str, log: Path) -> Tree:
        """Put the revision on disk in place of the last one, or raise `Unavailable`."""

    def describe(self, revision: str) -> Revision: ...
