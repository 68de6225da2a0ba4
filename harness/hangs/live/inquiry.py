"""What the rank that leads an inquiry makes of the answers."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from harness._util.wording import name_ranks
from harness.hangs.dumps.diagnosis import Seen, diagnose
from harness.hangs.dumps.history import History, as_plain, from_plain, frozen
from harness.hangs.records import Doing, ThreadState

GRACE = 10  # times `after`, for a rank that does not answer or that stays in its loader


class Answer(NamedTuple):
    history: History
    seen: Seen
    progress: str
    quiet: float  # seconds since its progress changed
    loading: bool
    token: str  # tells this process from those of the job's other attempts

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


def conclude(
    earlier: Mapping[int, Answer], later: Mapping[int, Answer], size: int, after: float
) -> Conclusion | None:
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
    is_proved = found.kind != "stall"
    is_overdue = quiet >= GRACE * after and (
        any(rank not in earlier for rank in silent)
        or any(later[rank].quiet >= GRACE * after for rank in loading)
    )
    who = f" for {name_ranks(found.awaited)}" if found.awaited else ""
    if has_failed:
        headline = (
            f"A rank has gone: calls have failed for want of {name_ranks(silent) if silent else 'a peer'}."
        )
    else:
        have = "has" if len(waiting) == 1 else "have"
        headline = f"Suspected hang: {len(waiting)} of {size} ranks {have} waited {quiet:.0f} s{who}."
    lines = [found.report(headline), ""]
    if loading:
        lines.append(f"In a data loader: {name_ranks(loading)}.")
    if silent:
        lines.append(f"No answer from {name_ranks(silent)}: exited, killed, frozen, or not attached.")
    if not (is_proved or is_overdue or has_failed):
        lines.append("The call may yet come, so this proves nothing.")
    identity = repr([is_proved, [later[rank].progress for rank in waiting], silent])
    return Conclusion(
        "\n".join(lines).strip(), hashlib.sha256(identity.encode()).hexdigest(), is_proved or is_overdue
    )
