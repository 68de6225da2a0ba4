"""Pairs the ranks' optimizers by what they hold, applies the rules to each step, and says what came of it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from harness._util.errors import Finding, NothingAudited, TrainingFault
from harness._util.frames import show_site
from harness._util.wording import counted, name_ranks
from harness.training.keys import PREFIX, Key
from harness.training.layout import Layout, summarise
from harness.training.rules import RANK_RULES, RULES, TEAM_RULES
from harness.training.rules.rule import Fault, Rule, TeamStep
from harness.training.snapshot import Snapshot

_MOST_WAITING = 256  # steps of one optimizer that some rank has yet to take
_MOST_TEAMS = 4096  # for a program that makes an optimizer at every step
_NO_STEP = (
    "the audit saw no optimizer step, so it has checked nothing.",
    "It sees each call of step() on a torch.optim.Optimizer. Run at least one, or leave the audit off for "
    "this program.",
)
_NO_LAYOUT = (
    "the ranks train one model, but no rule across ranks could run.",
    "They exchange tensors in their steps, yet no wrapper, mesh, collective or equal value shows which of "
    "them replicate or split a parameter. Each rank's own steps have no fault. To check the rest, record "
    "the run on one rank and on several, and compare the records with `mesh-harness diff`.",
)


class _Team:
    """One optimizer, on all the ranks that have it."""

    def __init__(self, first: Snapshot) -> None:
        self.family, self.plain_names = first.family, _plain_names(first)
        self.layout, self.rules = Layout(), [rule() for rule in TEAM_RULES]
        self.reached: dict[int, tuple[int, int]] = {}  # by rank: the `join` block, and the step within it
        self.waiting: dict[tuple[int, int], dict[int, Snapshot]] = defaultdict(dict)
        self._new_names: dict[int, dict[str, str]] = {}

    def admit(self, rank: int, first: Snapshot) -> None:
        self.reached[rank] = first.joins, 0
        if first.family != self.family and _plain_names(first) == self.plain_names:
            self._new_names[rank] = dict(zip(first.family, self.family, strict=True))

    def add(self, rank: int, snapshot: Snapshot) -> None:
        if names := self._new_names.get(rank):  # one of the ranks had trained another model before
            snapshot = snapshot._replace(
                roles={names[name]: role for name, role in snapshot.roles.items() if name in names},
                marks={
                    Key(kind, names[name]): mark
                    for (kind, name), mark in snapshot.marks.items()
                    if name in names
                },
            )
        joins, steps = self.reached[rank]
        self.reached[rank] = snapshot.joins, steps + 1 if snapshot.joins == joins else 1
        self.waiting[self.reached[rank]][rank] = snapshot

    def is_ready(self, world_size: int) -> bool:
        is_complete = len(self.reached) == world_size and min(self.reached.values()) >= min(self.waiting)
        return is_complete or len(self.waiting) > _MOST_WAITING


def _plain_names(snapshot: Snapshot) -> tuple[str, ...]:
    return tuple(PREFIX.sub("", name) for name in snapshot.family)


class Auditor:
    def __init__(self, world_size: int, skipped: Collection[str], exact: bool) -> None:
        """`exact` says that equal work gives equal bits, as on a CPU."""
        self._size, self._skipped, self._exact = world_size, skipped, exact
        self._rules = [rule() for rule in RANK_RULES]
        self._teams: dict[tuple[int, int], _Team] = {}  # by rank and optimizer, the latest to step last
        self._open: dict[tuple[str, str], list[_Team]] = defaultdict(list)  # those that lack a rank
        self._checked: set[str] = set()
        self._layouts: dict[str, str] = {}
        self._steps: Counter[int] = Counter()
        self._shares_a_model = self._has_compared = False
        self._fault: Fault | None = None
        self.found: tuple[Finding, list[int]] | None = None

    def add(self, rank: int, snapshot: Snapshot) -> None:
        self._steps[rank] = snapshot.step
        self._shares_a_model |= snapshot.communicates or len(snapshot.data_peers) > 1
        self._report(fault for rule in self._rules for fault in rule.step(rank, snapshot))
        if self.found:
            return
        team = self._teams.pop((rank, snapshot.optimizer), None) or self._team_for(rank, snapshot)
        self._teams[rank, snapshot.optimizer] = team
        team.add(rank, snapshot)
        while team.waiting and team.is_ready(self._size):
            self._judge(team)
        if len(self._teams) > _MOST_TEAMS * self._size:
            self._close(next(iter(self._teams.values())))

    def _team_for(self, rank: int, first: Snapshot) -> _Team:
        """The oldest that holds the same, or else some of the same. A pipeline's stages go by order."""
        is_wrapped = first.data_peers or any(role.axes for role in first.roles.values() if role.held)
        kind = "wrapped" if is_wrapped else "by hand" if first.communicates else "alone"
        names = _plain_names(first)
        keys = [("stage", "")] if first.stage_peers else [(kind, name) for name in names]
        teams = list(
            {team: None for key in keys for team in self._open.get(key, ()) if rank not in team.reached}
        )
        same = [team for team in teams if team.plain_names == names and not first.stage_peers]
        team = next(iter(same or teams), None) or _Team(first)
        if not team.reached:
            for key in keys:
                self._open[key] = [each for each in self._open[key] if len(each.reached) < self._size] + [
                    team
                ]
        team.admit(rank, first)
        return team

    def _judge(self, team: _Team) -> None:
        snapshots = dict(sorted(team.waiting.pop(min(team.waiting)).items()))
        team.layout.learn(snapshots)
        step = TeamStep(snapshots, team.layout, self._exact)
        self._report(fault for rule in team.rules for fault in rule.step(step))

    def _close(self, team: _Team) -> None:
        while team.waiting:
            self._judge(team)
        self._end(team.rules)
        compared = [rule for rule in team.rules if rule.checked and rule.compares_values]
        self._has_compared |= bool(compared) or (team.layout.is_split and len(team.reached) > 1)
        self._layouts |= team.layout.describe()
        for key in [key for key, each in self._teams.items() if each is team]:
            del self._teams[key]

    def _end(self, rules: Iterable[Rule]) -> None:
        for rule in rules:
            self._report(rule.end())
            self._checked.update([rule.name] if rule.checked else [])

    def finish(self) -> None:
        """Every rank has come to its end."""
        teams = list(dict.fromkeys(self._teams.values()))
        self._teams.clear()
        for team in teams:  # their last steps may show the cause of what the other rules have seen
            while team.waiting:
                self._judge(team)
        self._end(self._rules)
        for team in teams:
            self._close(team)
        if not self.found and (not self._steps or (self._shares_a_model and not self._has_compared)):
            what, detail = _NO_LAYOUT if self._steps else _NO_STEP
            self.found = Finding(NothingAudited, "TrainingFault", what, detail), list(range(self._size))

    def _report(self, found: Iterable[Fault]) -> None:
        """The first fault stands, and other ranks that show the same one join it."""
        faults = [fault for fault in found if fault.rule not in self._skipped]
        for fault in sorted(faults, key=lambda fault: fault.is_effect):
            first = self._fault = self._fault or fault
            if (fault.rule, fault.what) == (first.rule, first.what):
                finding, ranks = self.found or (_finding(fault), [])
                self.found = finding, sorted({*ranks, *fault.ranks})

    def summary(self) -> str:
        rules = [rule for rule in RULES if rule not in self._skipped]
        lists = {
            "checked": [rule for rule in rules if rule in self._checked],
            "nothing to check": [rule for rule in rules if rule not in self._checked],
            "switched off": [rule for rule in RULES if rule in self._skipped],
        }
        steps, names = counted(max(self._steps.values()), "step"), counted(len(self._layouts), "parameter")
        lines = [f"no fault in {steps} of {names} on {name_ranks(self._steps)}."]
        lines += [f"  layout: {words}" for words in summarise(self._layouts) if self._size > 1]
        lines += [f"  {title}: {', '.join(found)}" for title, found in lists.items() if found]
        if idle := [rank for rank in range(self._size) if rank not in self._steps]:
            lines.append(f"  took no step: {name_ranks(idle)}")
        return "\n".join(lines)


def _finding(fault: Fault) -> Finding:
    lines = [*(f"  {fact}" for fact in fault.facts), ""] if fault.facts else []
    for label, site in ("step", fault.snapshot.site), *fault.sites:
        lines += [f"  {'' if index else label:<5}  {line}" for index, line in enumerate(show_site(site[:4]))]
    lines += ["", fault.advice, f'If this is meant, pass audit_skip="{fault.rule}" or --audit-skip.']
    what = f"at step {fault.snapshot.step}, {fault.what}."
    return Finding(TrainingFault, "TrainingFault", what, "\n".join(lines))
