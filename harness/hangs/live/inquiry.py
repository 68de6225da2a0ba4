"""What the rank that leads an inquiry makes of the answers."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from harness._util.wording import name_ranks
from harness.hangs.dumps.diagnosis import Seen, diagnose
from harness.hangs.dumps.history import History, as_plain, from_plain, frozen
from harness.hangs.judge.ledger import Ledger
from harness.hangs.records import Call, Doing, ThreadState


class Answer(NamedTuple):
    history: History
    seen: Seen
    progress: str
    quiet: float  # seconds since its progress changed
    loading: bool
    token: str  # tells this process from those of the job's other attempts
    dead: list[int]  # the ranks whose processes it knows to have ended

    def plain(self) -> Any:
        threads = [thread._replace(doing=thread.doing.name) for thread in self.seen.threads]  # type: ignore[arg-type]
        return [as_plain(self.history), [threads, *self.seen[1:]], *self[2:]]

    @staticmethod
    def of(plain: Any) -> "Answer":
        history, (threads, *seen), *rest = plain
        states = tuple(ThreadState(name, Doing[doing], *more) for name, doing, *more in frozen(threads))
        return Answer(from_plain(history), Seen(states, *seen), *rest)


class Conclusion(NamedTuple):
    report: str
    identity: str  # the same for as long as the same stall lasts
    is_hopeless: bool


def may_be_deadlocked(answers: Mapping[int, Answer], size: int) -> bool:
    """Then the next round must be thorough."""
    seen = {
        rank: each.seen._replace(threads=each.seen.threads[:1], busy=False) for rank, each in answers.items()
    }
    return diagnose({rank: each.history for rank, each in answers.items()}, size, seen).is_deadlocked


def conclude(earlier: Mapping[int, Answer], later: Mapping[int, Answer], size: int) -> Conclusion | None:
    """Answers come at different moments. Two rounds that agree show a moment when all held at once."""
    steady = {rank for rank in later if rank in earlier and earlier[rank].progress == later[rank].progress}
    seen = {
        rank: each.seen._replace(busy=each.seen.busy or rank not in steady or not earlier[rank].seen.is_held)
        for rank, each in later.items()
    }
    found = diagnose({rank: each.history for rank, each in later.items()}, size, seen)
    has_failed = any(each.failed for each in seen.values())
    if not (waiting := [rank for rank in found.waiting if rank in steady]):
        return None
    quiet, silent = max(later[rank].quiet for rank in waiting), sorted(set(range(size)) - later.keys())
    loading = [rank for rank in found.awaited if rank in steady and later[rank].loading]
    dead = sorted({rank for each in earlier.values() for rank in each.dead}.intersection(silent))
    stuck = [each.call for rank in waiting for each in found.frontier.queued.get(rank, ())]
    is_hopeless = (
        found.is_deadlocked
        or any(_cannot_agree(found.frontier.ledger, call) for call in stuck)
        or any(call.queued and call.needs_all and not set(dead).isdisjoint(call.members) for call in stuck)
    )
    if found.kind == "mismatch" and not (is_hopeless or has_failed):
        found = found._replace(kind="stall")  # the ranks have got past it, or still may
    who = f" for {name_ranks(found.awaited)}" if found.awaited else ""
    if has_failed:
        headline = (
            f"A rank has gone: calls have failed for want of {name_ranks(silent) if silent else 'a peer'}."
        )
    else:
        have, what = "has" if len(waiting) == 1 else "have", "Hang" if is_hopeless else "Suspected hang"
        headline = f"{what}: {len(waiting)} of {size} ranks {have} waited {quiet:.0f} s{who}."
    lines = [found.report(headline), ""]
    if loading:
        lines.append(f"In a data loader: {name_ranks(loading)}.")
    if dead:
        lines.append(f"No answer from {name_ranks(dead)}, whose process has ended.")
    if unheard := [rank for rank in silent if rank not in dead]:
        lines.append(f"No answer from {name_ranks(unheard)}: dead, frozen, holding the GIL, or not attached.")
    if not (is_hopeless or has_failed):
        lines.append("The call may yet come, so this proves nothing, and the job goes on.")
    identity = repr([is_hopeless, [later[rank].progress for rank in waiting], silent])
    return Conclusion("\n".join(lines).strip(), hashlib.sha256(identity.encode()).hexdigest(), is_hopeless)


def _cannot_agree(ledger: Ledger, call: Call) -> bool:
    """Whether every member has come to this call, and they differ."""
    meeting = ledger.mismatch or {}
    return len(meeting) == len(call.members) and all(each.slot == call.slot for each in meeting.values())
