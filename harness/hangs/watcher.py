"""Decides when to ask the ranks for their states, and when a verdict has stood for long enough."""

import math
from collections.abc import Callable

from harness._util import timing
from harness._util.errors import Deadlock
from harness.hangs import report
from harness.hangs.judge import verdict
from harness.hangs.judge.ledger import Ledger
from harness.hangs.records import RankState, Slot


class Watcher:
    def __init__(self, world_size: int, ask: Callable[[], None], suspect: Callable[[str], None]) -> None:
        self.ledger = Ledger()
        self.states: dict[int, RankState] = {}  # the answers to the latest request
        self.nothing_abandoned = False
        self._world_size, self._ask, self._suspect = world_size, ask, suspect
        self._asked_at = 0.0
        self._asking = False
        self._open_since: dict[Slot, float] = {}
        self._queued: list[Slot] = []
        self._count, self._quiet_since, self._next_look = 0, 0.0, math.inf
        self._suspected: set[Slot] = set()
        self._evidence: object = None
        self._evidence_since = 0.0

    def ask(self, now: float) -> None:
        self.states, self._asked_at, self._asking = {}, now, True
        self._ask()

    def tick(self, now: float) -> Deadlock | None:
        if self._asking:
            if len(self.states) < self._world_size and now - self._asked_at < timing.ANSWER:
                return None
            self._asking = False
            return self._judge(now)
        if now - self._asked_at >= timing.ASK_EVERY:
            earlier, self._asked_at = self._open_since, now
            self._open_since = {slot: earlier.get(slot, now) for slot in [*self.ledger.open, *self._queued]}
            if self.ledger.count != self._count:
                self._count, self._quiet_since, self._next_look = (
                    self.ledger.count,
                    now,
                    now + timing.ASK_EVERY / 2,
                )
            # A wait on a device or on the store may leave no slot open.
            if earlier.keys() & self._open_since.keys() or now >= self._next_look:
                self._next_look = now + min((now - self._quiet_since) / 2, timing.LOOK_AT_LEAST_EVERY)
                self.ask(now)
        return None

    def _judge(self, now: float) -> Deadlock | None:
        ledger, states = self.ledger, self.states
        self._queued = [queued.call.slot for state in states.values() for queued in state.queued]
        all_finished = len(states) == self._world_size and all(state.finished for state in states.values())
        if all_finished:
            stuck, word = verdict.abandoned(ledger, states), report.abandoned
            self.nothing_abandoned = not stuck
        else:
            stuck, word = verdict.deadlocked(ledger, states, self._world_size), report.deadlock

        # Answers come at different moments. Two rounds that agree show a moment when all held at once.
        evidence = stuck, [_progress(states[rank]) for rank in stuck]
        if evidence != self._evidence:
            self._evidence, self._evidence_since = evidence, now
        elif stuck and self._asked_at - self._evidence_since >= self._patience(stuck) - timing.ASK_EVERY / 2:
            return Deadlock(word(ledger, states, stuck, self._world_size))
        self._voice_suspicion(now)
        return None

    def _patience(self, stuck: verdict.Waits) -> float:
        ended = {rank for rank, state in self.states.items() if state.finished}
        if len(ended | stuck.keys()) < self._world_size:
            return timing.STEADY_IF_SOME_RANK_RUNS
        if not all(stuck.values()) or any(self.states[rank].queued for rank in stuck):
            return timing.STEADY_IF_UNSEEN
        needs_all = all(call.needs_all for calls in stuck.values() for call in calls)
        return timing.STEADY if needs_all else timing.STEADY_IF_SOME_CALL_NEEDS_FEW

    def _voice_suspicion(self, now: float) -> None:
        waits = verdict.pending(self.ledger, self.states)
        # A rank that goes on making calls is not hung, whatever it has left open.
        slots = {
            call.slot
            for rank, calls in waits.items()
            for call in calls
            if now - self._open_since.get(call.slot, now) >= timing.SUSPECT_AFTER
            and self.ledger.latest[rank].slot in self._open_since
        }
        if slots and not slots & self._suspected:
            self._suspect(
                f"Suspected hang: {timing.SUSPECT_AFTER:.0f} s of waiting, but the call may yet come. "
                f"Waiting on.\n\n{report.picture(self.ledger, self.states, self._world_size)}"
            )
        self._suspected = (self._suspected | slots) & self._open_since.keys()


def _progress(state: RankState) -> object:
    return (
        state.calls,
        state.unfinished,
        state.syncs,
        [thread.keys for thread in state.threads if thread.keys],
    )
