"""Pairs up the ranks' calls as they arrive, and forgets each operation once all its members agree."""

from collections import defaultdict

from harness.hangs.records import MAKE_GROUP, Call, Slot

Meeting = dict[int, Call]  # the calls made so far at one slot, by rank


class Ledger:
    def __init__(self) -> None:
        self.open: dict[Slot, Meeting] = {}  # where some member has not come, oldest first
        self.count = 0
        self.latest: dict[int, Call] = {}  # by rank
        self.mismatch: Meeting | None = None  # the first; it goes on filling as members come
        self.drift: dict[str, Meeting] = {}  # by lane: since when its members have met from different lines
        self._groups_made: dict[Slot, Meeting] = {}

    def add(self, call: Call) -> None:
        self.latest[call.rank], self.count = call, self.count + 1
        if call.settles:
            self.open.pop(call.settles, None)
        # Two sets of ranks can each make a different group under one name, one set after the other.
        slot = call.slot
        meeting = self._groups_made.get(slot) or self.open.setdefault(slot, {})
        # Until a mismatch, those that have terms all have the same, so one of them stands for all.
        one = next((other for other in meeting.values() if other.terms), None) if call.terms else None
        if self.mismatch is None and (call.splits or (one and one.terms != call.terms)):
            self.mismatch = meeting if differences(call, meeting) else None
        meeting[call.rank] = call
        if len(meeting) >= len(call.members) and meeting is not self.mismatch:
            self.open.pop(slot, None)
            if call.op == MAKE_GROUP:
                self._groups_made[slot] = meeting
            elif all(other.site[:1] == call.site[:1] for other in meeting.values()):
                self.drift.pop(call.lane, None)
            elif call.terms[:1] == (("operation", call.op),):  # a send and its recv never share a line
                self.drift.setdefault(call.lane, meeting)

    def calls_made(self, rank: int) -> int:
        return self.latest[rank].number if rank in self.latest else 0

    def missing(self, call: Call) -> list[int]:
        meeting = self.open.get(call.slot)
        return [rank for rank in call.members if rank not in meeting] if meeting else []

    def unmatched(self) -> dict[int, list[Call]]:
        """Each rank's calls that some member has not joined, oldest first."""
        calls = defaultdict(list)
        for meeting in self.open.values():
            for call in meeting.values():
                calls[call.rank].append(call)
        return {rank: sorted(made, key=lambda call: call.number) for rank, made in calls.items()}


def differences(call: Call, meeting: Meeting) -> list[str]:
    """The names of the terms on which a call disagrees with those already at its slot."""
    names: dict[str, None] = {}
    for other in meeting.values():
        if call.terms and other.terms and call.terms != other.terms:
            if ("operation", call.op) in call.terms and call.op != other.op:
                return ["operation"]
            names.update(
                {
                    mine[0]: None
                    for mine, theirs in zip(call.terms, other.terms, strict=False)
                    if mine != theirs
                }
            )
        elif call.splits and other.splits:
            me, them = call.members.index(call.rank), call.members.index(other.rank)
            if call.splits[0][them] != other.splits[1][me] or other.splits[0][me] != call.splits[1][them]:
                names["split size"] = None
    return list(names)
