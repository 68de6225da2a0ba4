"""What a folder of dumps shows, and what it cannot."""

from collections.abc import Iterator
from typing import NamedTuple

from harness._util.wording import name_ranks
from harness.hangs import report
from harness.hangs.dumps.diagnosis import Diagnosis, diagnose
from harness.hangs.dumps.folder import Dumps

_MOST_FILES = 3


class Explanation(NamedTuple):
    verdict: str  # mismatch, deadlock, hang, inconclusive or none
    world_size: int
    waiting: list[int]
    awaited: list[int]
    without_dump: list[int]
    emulated: bool
    notes: list[str]
    report: str


def explain(dumps: Dumps) -> Explanation:
    histories = dumps.histories.values()
    groups = {lane.members for history in histories for lane in history.lanes.values()}
    size = max(1 + max([*dumps.histories, *dumps.unreadable]), *(each.least_world_size for each in histories))
    found, missing = diagnose(dumps.histories, size, None), sorted(set(range(size)) - dumps.histories.keys())
    at_fault = set(found.awaited).difference(missing, found.frontier.forgetful) if found.waiting else set()
    # On gloo, a last call that timed out looks like one that ended, and no list has the rank it lacked.
    may_be_larger = None in groups and not any(each.knows_world_size for each in histories)
    unsure = bool(missing or found.frontier.apart or not groups or may_be_larger)
    verdict = {
        "stall": "hang" if at_fault else "inconclusive",
        "none": "inconclusive" if unsure else "none",
    }.get(found.kind, found.kind)
    headline = _headline(found, at_fault, unsure)
    notes = list(_notes(dumps, found, missing, None in groups, bool(groups)))
    if may_be_larger:
        notes.append(
            f"They do not say how many ranks the job has. If it has more than {size}, suspect those."
        )
    text = found.report(headline).replace("gave no answer", "left no dump that can be read")
    if found.kind == "stall":
        text = text.replace(
            headline, "\n\n".join(filter(None, [headline, report.stuck(found.frontier.stuck)])), 1
        )
    listed = "".join(f"\n  - {note}" for note in notes)
    if notes:
        text += f"\n\nWhat the dumps cannot show:{listed}"
    if dumps.emulated:
        text += "\n\nThese dumps are from emulated GPUs."
    return Explanation(verdict, size, found.waiting, found.awaited, missing, dumps.emulated, notes, text)


def _headline(found: Diagnosis, at_fault: set[int], unsure: bool) -> str:
    size, stuck = found.world_size, found.frontier.stuck
    waiting = f"{len(found.waiting)} of {size} ranks {'waits' if len(found.waiting) == 1 else 'wait'}"
    if at_fault:
        causes = (
            [f"{name_ranks(stuck)} {'is' if len(stuck) == 1 else 'are'} stuck on the GPU"] if stuck else []
        )
        causes += [f"{name_ranks(absent)} never came"] if (absent := at_fault - stuck.keys()) else []
        return f"Hang: {waiting}, and {' and '.join(causes)}."
    if not found.waiting:
        if stuck:
            return f"No full answer: nobody waits yet for {name_ranks(stuck)}."
        return f"{'No full answer' if unsure else 'No hang'}: no dump of the {size} ranks shows a wait."
    if found.awaited:
        return f"No full answer: {waiting}, perhaps for {name_ranks(found.awaited)}."
    if found.frontier.ledger.open:
        return f"No full answer: {waiting}, perhaps for each other."
    return f"No full answer: {waiting} in calls that every known member has made."


def _notes(
    dumps: Dumps, found: Diagnosis, missing: list[int], unlisted: bool, has_calls: bool
) -> Iterator[str]:
    frontier = found.frontier
    if not has_calls:
        yield "They hold no call. Set TORCH_FR_BUFFER_SIZE, or on torch 2.7 TORCH_NCCL_TRACE_BUFFER_SIZE."
    if missing:
        yield f"There is none for {name_ranks(missing)}. A rank that was killed, or is frozen, writes none."
    yield from (f"{why}." for why in list(dumps.unreadable.values())[:_MOST_FILES])
    if frontier.forgetful:
        yield f"The ring buffer of {name_ranks(frontier.forgetful)} has wrapped past a group's last call."
    elif wrapped := [rank for rank, history in dumps.histories.items() if history.wrapped]:
        yield f"The ring buffer of {name_ranks(wrapped)} has wrapped, so older calls were not compared."
    if any(history.filtered for history in dumps.histories.values()):
        yield "They hold only unfinished calls, so finished ones were not compared."
    if frontier.unsure - frontier.forgetful and found.kind == "stall" and not found.awaited:
        yield "Without the earlier calls, a send cannot be paired with its recv, nor an absence be proved."
    if unlisted:
        yield "They list no group's members, so these are the ranks seen to use it. Some may be missing."
        yield "gloo records no send or recv, and does not say whether a call ended well or timed out."
    if frontier.apart or (frontier.stuck and not found.waiting):
        yield "The ranks stop at different calls, as when the dumps are taken at different moments."
    if found.kind == "deadlock":
        yield "They have no threads, so a rank is taken to wait for its unfinished calls."
    elif set(found.awaited) - frontier.stuck.keys():
        yield "They have no stack of a rank that is in no call. harness.attach() shows that."
    elif found.waiting and not (unlisted or frontier.stuck):
        yield "They have no reduce op or root. If those agree, suspect the network or a GPU."
