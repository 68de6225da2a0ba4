"""The search: both ends first, then whatever the history's walk asks for."""

from typing import Protocol

from harness.bisect.model import BisectError, History, Result, Side, Status, Step, Walk


class Tester(Protocol):
    def __call__(self, revision: str, place: str, *, every_run: bool, bad_end: Step | None) -> Step: ...


def start_walk(history: History, good: str, bad: str, *, fixed: bool) -> Walk:
    old, new = (bad, good) if fixed else (good, bad)
    if old == new:
        raise BisectError("--good and --bad are the same revision.")
    if history.precedes(new, old):
        if fixed:
            raise BisectError("With --fixed, --bad must be older than --good. Swap them, or drop --fixed.")
        raise BisectError("--good is newer than --bad. Swap them, or add --fixed to look for a fix.")
    return history.walk(old, new)


def search(history: History, walk: Walk, good: str, bad: str, test: Tester, *, fixed: bool) -> Result:
    bad_end = test(bad, "bad end", every_run=True, bad_end=None)
    good_end = test(good, "good end", every_run=True, bad_end=bad_end)
    steps = [bad_end, good_end]
    if fault := _fault_of_ends(good_end, bad_end):
        return Result(fault, fixed, good_end, bad_end, steps)

    while (revision := walk.next()) is not None:
        left = max(1, (len(walk.candidates()) - 1).bit_length())
        place = "about 1 step left" if left == 1 else f"about {left} steps left"
        steps.append(test(revision, place, every_run=False, bad_end=bad_end))
        walk.mark(revision, side_of(steps[-1], fixed=fixed))

    candidates = [history.describe(revision) for revision in walk.candidates()]
    status: Status = "older_than_fork" if not candidates else "found" if len(candidates) == 1 else "ambiguous"
    return Result(status, fixed, good_end, bad_end, steps, candidates)


def side_of(step: Step, *, fixed: bool) -> Side:
    if step.outcome.verdict == "skip":
        return "skip"
    return "new" if (step.outcome.verdict == "good") == fixed else "old"


def _fault_of_ends(good: Step, bad: Step) -> Status | None:
    if good.outcome.verdict == "bad" or bad.outcome.verdict == "good":
        return "wrong_ends"
    if "wrong_probe" in (good.outcome.cause, bad.outcome.cause):
        return "wrong_probe"
    return "untestable_end" if "skip" in (good.outcome.verdict, bad.outcome.verdict) else None
