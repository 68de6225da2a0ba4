"""Puts histories before the watch's judge, and says what came of it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from harness.hangs import report
from harness.hangs.dumps.frontier import Frontier, frontier_of
from harness.hangs.dumps.history import History
from harness.hangs.judge import verdict
from harness.hangs.records import Doing, RankState, ThreadState

_UNSEEN = (ThreadState("MainThread", Doing.UNSEEN),)


class Seen(NamedTuple):
    """What a live rank knows beside its history."""

    threads: tuple[ThreadState, ...]
    busy: bool
    failed: bool  # in a call, because a peer had gone

    @property
    def is_held(self) -> bool:
        return self.failed or any(thread.doing is Doing.BLOCKED for thread in self.threads)


class Diagnosis(NamedTuple):
    kind: Literal["mismatch", "deadlock", "stall", "none"]
    waiting: list[int]
    awaited: list[int]  # the ranks that some call lacks or that are stuck, and that wait for nobody
    frontier: Frontier
    states: verdict.States
    world_size: int

    @property
    def is_deadlocked(self) -> bool:
        return bool(verdict.deadlocked(self.frontier.ledger, self.states, self.world_size))

    def report(self, headline_of_a_stall: str) -> str:
        ledger, states, size = self.frontier.ledger, self.states, self.world_size
        if self.kind == "mismatch" and ledger.mismatch:
            return report.mismatch(ledger, ledger.mismatch, states)
        if self.kind == "deadlock":
            return report.deadlock(ledger, states, verdict.deadlocked(ledger, states, size), size)
        return report.stall(headline_of_a_stall, ledger, states, size)


def diagnose(histories: Mapping[int, History], world_size: int, seen: Mapping[int, Seen] | None) -> Diagnosis:
    held = None if seen is None else {rank for rank in seen if seen[rank].is_held}
    frontier = frontier_of(histories, world_size, held)
    ledger, states = frontier.ledger, {}
    for rank in histories:
        threads, busy, failed = seen[rank] if seen else (_UNSEEN, False, False)
        queued = tuple(frontier.queued.get(rank, ()))
        numbers = frozenset(each.call.number for each in queued)
        made_at = {
            each.call.site: each.call.number for each in queued if not each.call.queued or each.call.first_use
        }
        if threads[0].doing is Doing.BLOCKED:
            threads = (threads[0]._replace(call=made_at.get(threads[0].site)), *threads[1:])
        busy = busy or failed or rank in frontier.unsure or rank in frontier.stuck
        states[rank] = RankState(rank, ledger.calls_made(rank), threads, numbers, busy=busy, queued=queued)
    waiting = sorted({*frontier.queued, *(held or ())}.difference(frontier.stuck))
    lacking = {each.call.slot: each.call for queued in frontier.queued.values() for each in queued}
    absent = {rank for call in lacking.values() for rank in ledger.missing(call)}
    awaited = sorted(absent.union(frontier.stuck).difference(waiting))
    rest = waiting, awaited, frontier, states, world_size
    if ledger.mismatch:
        return Diagnosis("mismatch", *rest)
    if verdict.deadlocked(ledger, states, world_size):
        return Diagnosis("deadlock", *rest)
    return Diagnosis("stall", *rest) if waiting or awaited else Diagnosis("none", *rest)
