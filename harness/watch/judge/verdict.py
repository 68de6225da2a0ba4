"""Whether ranks are deadlocked, as pure functions of the ledger and of their states."""

from collections.abc import Mapping

from harness.watch.judge.ledger import Ledger
from harness.watch.records import Call, Doing, RankState

States = Mapping[int, RankState]
Waits = dict[int, list[Call]]  # by rank


def pending(ledger: Ledger, states: States) -> Waits:
    """Each rank's calls that lack a member and have not finished without it."""
    unmatched = ledger.unmatched()
    waits = {}
    for rank, state in states.items():
        unfinished = state.unfinished | {thread.call for thread in state.threads}
        waits[rank] = [call for call in unmatched.get(rank, ()) if call.number in unfinished]
    return waits


def deadlocked(ledger: Ledger, states: States, world_size: int) -> Waits:
    """The ranks that can never go on, with the calls that hold them. Empty if none is certain.

    Start from every rank that cannot move unprompted. Release any that a free rank could still
    serve, and repeat. Whatever is left could be served only by itself.
    """
    waits = pending(ledger, states)
    held = {rank for rank, state in states.items() if _is_passive(state, waits[rank], ledger)}
    if len(held) < world_size:
        # A wait that we cannot see into may be for a transfer that a free rank is still feeding.
        held = {rank for rank in held if not _waits_unseen(states[rank])}
    while released := {rank for rank in held if any(_may_finish(call, ledger, held) for call in waits[rank])}:
        held -= released
    stuck = {rank: waits[rank] for rank in sorted(held) if waits[rank]}
    # If only ranks that have finished are held, nobody is kept waiting yet: see `abandoned`.
    return stuck if any(not states[rank].finished for rank in stuck) else {}


def abandoned(ledger: Ledger, states: States) -> Waits:
    """Once every rank has finished: the calls that were started, never matched and never waited for."""
    left = {}
    for rank, calls in pending(ledger, states).items():
        excused = states[rank].expiring | {thread.call for thread in states[rank].threads}
        left[rank] = [call for call in calls if call.number not in excused]
    return {rank: calls for rank, calls in left.items() if calls}


def _is_passive(state: RankState, waits: list[Call], ledger: Ledger) -> bool:
    """Whether the rank can make another call only after one of `waits` finishes."""
    doing = {thread.doing for thread in state.threads}
    if state.busy or state.calls != ledger.calls_made(state.rank) or state.expiring:
        return False
    if Doing.ACTIVE in doing or {Doing.PARKED, Doing.TICKS} <= doing:
        return False
    # A call that every member has made will finish, unless a device has it queued behind another.
    awaited = {thread.call for thread in state.threads if thread.doing is Doing.WAITS}
    if not awaited <= {call.number for call in waits} and not any(call.queued for call in waits):
        return False
    return bool(waits or state.ended)


def _waits_unseen(state: RankState) -> bool:
    doing = {thread.doing for thread in state.threads}
    return Doing.BLOCKED in doing or state.threads[0].doing is Doing.PARKED


def _may_finish(call: Call, ledger: Ledger, held: set[int]) -> bool:
    could_come = [rank not in held for rank in ledger.missing(call)]
    return all(could_come) if call.needs_all else any(could_come)
