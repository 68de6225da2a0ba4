"""Pairs the ranks' steps up, applies the rules to each, and says what came of it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from harness._util.errors import Finding, NothingAudited, TrainingFault
from harness._util.frames import Site, show_site
from harness._util.wording import name_ranks
from harness.training.judge.kinship import Kinship, Notes, alike
from harness.training.judge.replicas import ReplicaRules, settings_faults, settings_groups
from harness.training.judge.rows import RowRules
from harness.training.pieces import WEIGHT, Key
from harness.training.rules import RULES
from harness.training.snapshot import Fault, Snapshot

_MOST_WAITING = 256  # steps of one optimizer that some rank has yet to take
_MOST_LANES = 1024


@dataclass
class _Lane:
    """The steps of one optimizer."""

    rows: RowRules
    waiting: dict[int, dict[int, Snapshot]] = field(default_factory=dict)
    kinship: Kinship | None = None
    agreeing: list[list[int]] = field(default_factory=list)
    taken: dict[int, int] = field(default_factory=dict)
    latest: Snapshot | None = None


@dataclass
class _Orphan:
    note: Snapshot
    digests: dict[int, int] = field(default_factory=dict)


class Auditor:
    def __init__(self, world_size: int, skipped: Collection[str], exact: bool) -> None:
        """`exact` says that equal work gives equal bits, as on a CPU."""
        self._size, self._skipped, self._exact = world_size, skipped, exact
        self._lanes: dict[tuple[int, int], _Lane] = {}
        self._checked: Counter[str] = Counter()
        self._orphans: dict[str, _Orphan] = {}
        self._trained: set[str] = set()
        self._names: set[str] = set()
        self._steps: dict[int, int] = {}
        self.found: tuple[Finding, list[int]] | None = None

    def add(self, rank: int, note: Snapshot) -> None:
        if note.lane not in self._lanes:
            if len(self._lanes) >= _MOST_LANES:
                self._close(oldest := next(iter(self._lanes)))
                del self._lanes[oldest]
            self._lanes[note.lane] = _Lane(RowRules(self._checked))
        lane = self._lanes[note.lane]
        lane.taken[rank], self._steps[rank] = note.index, note.step
        lane.waiting.setdefault(note.index, {})[rank] = note
        while lane.waiting:
            index = min(lane.waiting)
            if len(lane.waiting[index]) < self._size and len(lane.waiting) <= _MOST_WAITING:
                break
            self._judge(lane, lane.waiting.pop(index))

    def finish(self) -> None:
        """Every rank has come to its end."""
        for key in self._lanes:
            self._close(key)
        for name, orphan in self._orphans.items():
            fault = Fault(
                "trained-parameters",
                f"{name} gets a gradient, but no optimizer holds it, and it never changes",
                "Give it to the optimizer. If it is meant to be frozen, call requires_grad_(False) on it.",
                tuple(orphan.digests),
            )
            self._report([fault], orphan.note)
        if not self._steps:
            detail = (
                "It sees each call of step() on a torch.optim.Optimizer. Run at least one, or leave the "
                "audit off for this program."
            )
            what = "the audit saw no optimizer step, so it has checked nothing."
            self.found = Finding(NothingAudited, "TrainingFault", what, detail), list(range(self._size))

    def _close(self, key: tuple[int, int]) -> None:
        lane = self._lanes[key]
        for index in sorted(lane.waiting):
            self._judge(lane, lane.waiting.pop(index))
        if lane.latest:
            self._report(lane.rows.last_faults(), lane.latest)
            if not key[1]:  # DDP's `join` is there to allow this
                self._report(self._uneven_steps(lane), lane.latest)

    def _uneven_steps(self, lane: _Lane) -> Iterator[Fault]:
        for team in lane.kinship.teams if lane.kinship else ():
            self._checked["equal-steps"] += 1
            if len(sides := alike({rank: lane.taken.get(rank, 0) for rank in team})) > 1:
                yield Fault(
                    "equal-steps",
                    "ranks that train one model have taken different numbers of steps",
                    "Some ranks skip a step on their own, such as for a loss that is not finite. "
                    "Have all ranks decide together.",
                    tuple(team),
                    tuple(f"{name_ranks(side)}: {lane.taken.get(side[0], 0)}" for side in sides),
                )

    def _judge(self, lane: _Lane, arrived: Notes) -> None:
        if self.found:
            return
        notes = dict(sorted(arrived.items()))
        is_first = lane.kinship is None
        if lane.kinship is None or not lane.kinship.covers(notes):
            lane.kinship = Kinship(notes, self._size)
            lane.agreeing = settings_groups(notes, lane.kinship)
        lane.latest = next(iter(notes.values()))
        replicas = ReplicaRules(notes, lane.kinship, self._checked, self._exact)
        self._follow_orphans(notes)
        faults = [  # causes before their effects
            *(fault._replace(ranks=(rank,)) for rank, note in notes.items() for fault in note.faults),
            *replicas.weights(is_first),
            *settings_faults(notes, lane.agreeing, self._checked),
            *lane.rows.tensor_faults(notes, lane.kinship),
            *replicas.updates(),
            *lane.rows.data_faults(notes, lane.kinship),
        ]
        self._checked["live-parameters"] += any(note.feeds for note in notes.values())
        self._checked["reduced-gradients"] += any(len(note.data_peers) > 1 for note in notes.values())
        if faults := [fault for fault in faults if fault.rule not in self._skipped]:
            self._report(faults, notes.get(faults[0].ranks[0], lane.latest))

    def _follow_orphans(self, notes: Notes) -> None:
        """An optimizer may yet take one on, here or on another rank, or the program may update it by hand."""
        self._checked["trained-parameters"] += 1
        for rank, note in notes.items():
            self._names.update(note.roles)
            for name, role in note.roles.items():
                mark = note.marks.get(Key(WEIGHT, name))
                if mark and role.orphan and name not in self._trained:
                    self._orphans.setdefault(name, _Orphan(note)).digests.setdefault(rank, mark.digest)
                orphan = self._orphans.get(name)
                if role.held or (orphan and mark and orphan.digests.get(rank, mark.digest) != mark.digest):
                    self._trained.add(name)
                    self._orphans.pop(name, None)

    def _report(self, found: Iterable[Fault], note: Snapshot) -> None:
        faults = [fault for fault in found if fault.rule not in self._skipped]
        if self.found or not faults:
            return
        fault = faults[0]
        ranks = {rank for other in faults if other[:2] == fault[:2] for rank in other.ranks}
        lines = [f"  {fact}" for fact in fault.facts] + [""] * bool(fault.facts)
        for label, site in ("step", note.site), *fault.sites:
            lines += _site_lines(label, site)
        lines += ["", fault.cause, f'If this is meant, pass audit_skip="{fault.rule}" or --audit-skip.']
        what = f"at step {fault.step or note.step}, {fault.what}."
        self.found = Finding(TrainingFault, "TrainingFault", what, "\n".join(lines)), sorted(ranks)

    def summary(self) -> str:
        steps, names = max(self._steps.values(), default=0), len(self._names)
        rules = [rule for rule in RULES if rule not in self._skipped]
        lists = {
            "checked": [rule for rule in rules if self._checked[rule]],
            "nothing to check": [rule for rule in rules if not self._checked[rule]],
            "switched off": [rule for rule in RULES if rule in self._skipped],
        }
        return "\n".join(
            [
                f"no fault in {steps} step{'s' * (steps != 1)} of {names} parameter{'s' * (names != 1)} "
                f"on {name_ranks(self._steps)}.",
                *(f"  {title}: {', '.join(found)}" for title, found in lists.items() if found),
            ]
        )


def _site_lines(label: str, site: Site) -> list[str]:
    return [f"  {label if index == 0 else '':<5}  {line}" for index, line in enumerate(show_site(site[:4]))]
