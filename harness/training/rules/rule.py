"""What a rule is, what it is shown, and what it finds."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from harness._util.frames import Site
from harness.training.keys import Key
from harness.training.layout import Layout, Snapshots
from harness.training.snapshot import Snapshot


class Fault(NamedTuple):
    rule: str
    snapshot: Snapshot  # of the step at which it began
    ranks: Iterable[int]
    what: str
    advice: str
    facts: tuple[str, ...] = ()
    sites: tuple[tuple[str, Site], ...] = ()  # beside that of the step
    is_effect: bool = False  # any other fault of the same step is likelier to be the cause

    def __str__(self) -> str:
        return f"{self.what} ({'; '.join(self.facts)})."


@dataclass
class TeamStep:
    """One step of one optimizer, on all the ranks that took it."""

    snapshots: Snapshots
    layout: Layout
    exact: bool  # equal work gives equal bits, as on a CPU
    gradients_are_final: bool = False  # else an optimizer may yet reduce a copy of them

    @cached_property
    def _keys(self) -> list[Key]:
        return list(dict.fromkeys(key for each in self.snapshots.values() for key in each.marks))

    def keys(self, kind: str) -> list[Key]:
        return [key for key in self._keys if key.is_of(kind)]

    def among(self, ranks: Iterable[int]) -> dict[int, Snapshot]:
        return {rank: self.snapshots[rank] for rank in ranks if rank in self.snapshots}


class Rule:
    name: ClassVar[str]
    holds: ClassVar[str]  # what must hold, for the manual
    checked = False  # it has had something to check

    def end(self) -> Iterable[Fault]:
        """What shows only when no more steps will come."""
        return ()

    def fault(self, snapshot: Snapshot, ranks: Iterable[int], what: str, advice: str, **more: Any) -> Fault:
        return Fault(self.name, snapshot, tuple(ranks), what, advice, **more)


class RankRule(Rule):
    """One of these sees every step of the run as it arrives, each rank's in order."""

    def step(self, rank: int, snapshot: Snapshot) -> Iterable[Fault]:
        raise NotImplementedError


class TeamRule(Rule):
    """One of these is made for each optimizer, and sees each of its steps on all ranks at once."""

    compares_values: ClassVar[bool] = True  # if only others could run, the audit has no full answer

    def step(self, step: TeamStep) -> Iterable[Fault]:
        raise NotImplementedError
