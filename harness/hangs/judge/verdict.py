"""Whether ranks are deadlocked, as pure functions of the ledger and of their states."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from harness._util.calls import compact
from harness.hangs.judge.ledger import Ledger
from harness.hangs.records import Call, Doing, RankState, Slot

States = Mapping[int, RankState]
Waits = dict[int, list[Call]]  # by rank


def pending(ledger: Ledger, states: States) -> Waits:
    """Each rank's unfinished calls that lack a member, or that are queued on its device."""
    unmatched = ledger.unmatched()
    waits = {}
    for rank, state in states.items():
        unfinished = state.unfinished | {thread.call for thread in state.threads}
        calls = {call.number: call for call in unmatched.get(rank, ()) if call.number in unfinished}
        calls |= {queued.call.number: queued.call for queued in state.queued}
        waits[rank] = [calls[number] for number in sorted(calls)]
    return waits


class Absences:
    """Who keeps a call from running: members that have not made it, or have it queued behind another."""

    def __init__(self, ledger: Ledger, states: States) -> None:
        self._ledger, self._absent = ledger, dict[Slot, Sequence[int]]()
        self._held_up: dict[Slot, set[int]] = defaultdict(set)
        for rank, state in states.items():
            for queued in state.queued:
                if state.unfinished.intersection(queued.behind):
                    self._held_up[queued.call.slot].add(rank)

    def is_held_up(self, call: Call) -> bool:
        return call.rank in self._held_up.get(call.slot, ())

    def of(self, call: Call) -> Sequence[int]:
        """For a call that is not held up on its own rank."""
        if call.slot not in self._absent:
            absent = {*self._ledger.missing(call), *self._held_up.get(call.slot, ())}
            self._absent[call.slot] = compact(absent) if absent else ()
        return self._absent[call.slot]

    def may_finish(self, call: Call, held: Collection[int], known: dict[object, bool]) -> bool:
        """`known` keeps the answers for this `held`."""
        if (key := (call.slot, call.needs_all)) not in known:
            could_come = [rank not in held for rank in self.of(call)]
            known[key] = (all if call.needs_all or not could_come else any)(could_come)
        return known[key] and not self.is_held_up(call)


def deadlocked(ledger: Ledger, states: States, world_size: int) -> Waits:
    """The ranks that can never go on, with the calls that hold them. Empty if none is certain.

    Start from every rank that cannot move unprompted. Release any that a free rank could still
    serve, and repeat. Whatever is left could be served only by itself.
    """
    waits, absences = pending(ledger, states), Absences(ledger, states)
    held = {rank for rank, state in states.items() if _is_passive(state, waits[rank], ledger)}
    batches = {rank: _batches(states[rank], waits[rank]) for rank in held}
    while True:
        # A wait that we cannot see into may be for a transfer or a key that a free rank is still to give.
        released = {rank for rank in held if len(held) < world_size and _waits_unseen(states[rank])}
        known: dict[object, bool] = {}
        released |= {
            rank
            for rank in held
            if any(all(absences.may_finish(call, held, known) for call in batch) for batch in batches[rank])
        }
        if not released:
            break
        held -= released
    stuck = {rank: waits[rank] for rank in sorted(held) if waits[rank] or _waits_on_store(states[rank])}
    # If only ranks that have finished are held, nobody is kept waiting yet: see `abandoned`.
    return stuck if any(not states[rank].finished for rank in stuck) else {}


def abandoned(ledger: Ledger, states: States) -> Waits:
    """Once every rank has finished: the calls that were started, never matched and never waited for."""
    left = {}
    for rank, calls in pending(ledger, states).items():
        awaited = {thread.call for thread in states[rank].threads}
        left[rank] = [call for call in calls if call.number not in awaited]
    return {rank: calls for rank, calls in left.items() if calls}


def _is_passive(state: RankState, waits: list[Call], ledger: Ledger) -> bool:
    """Whether the rank can make another call only after one of `waits` finishes, or a key is set."""
    doing = {thread.doing for thread in state.threads}
    if state.busy or state.calls != ledger.calls_made(state.rank) or (state.expiring and not state.finished):
        return False
    if Doing.ACTIVE in doing or {Doing.PARKED, Doing.TICKS} <= doing:
        return False
    # A thread that waits for a call's members goes on once they have all come.
    awaited = {thread.call for thread in state.threads if thread.doing is Doing.WAITS}
    if not awaited <= {call.number for call in waits}:
        return False
    return bool(waits or state.finished or _waits_on_store(state))


def _batches(state: RankState, waits: list[Call]) -> list[list[Call]]:
    batch_of = {queued.call.number: queued.batch for queued in state.queued}
    batches = defaultdict(list)
    for call in waits:
        batches[batch_of.get(call.number, call.number)].append(call)
    return list(batches.values())


def _waits_on_store(state: RankState) -> bool:
    return any(thread.keys for thread in state.threads)


def _waits_unseen(state: RankState) -> bool:
    return any(
        thread.doing is Doing.BLOCKED and (thread.keys or not state.queued) for thread in state.threads
    )
