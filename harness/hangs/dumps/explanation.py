"""What a folder of dumps shows, and what it cannot."""

from collections.abc import Iterator
from typing import NamedTuple

from harness._util.wording import name_ranks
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
    groups = {lane.members for history in dumps.histories.values() for lane in history.lanes.values()}
    size = 1 + max([*dumps.histories, *dumps.unreadable, *(members[-1] for members in groups if members)])
    found, missing = diagnose(dumps.histories, size, None), sorted(set(range(size)) - dumps.histories.keys())
    absent = sorted(set(found.awaited).difference(missing, found.frontier.forgetful))
    unsure = bool(missing or found.frontier.apart or not groups)
    verdict = {
        "stall": "hang" if absent else "inconclusive",
        "none": "inconclusive" if unsure else "none",
    }.get(found.kind, found.kind)
    waiting = f"{len(found.waiting)} of {size} ranks {'waits' if len(found.waiting) == 1 else 'wait'}"
    if absent:
        headline = f"Hang: {waiting}, and {name_ranks(absent)} never came."
    elif found.awaited:
        headline = f"No full answer: {waiting}, perhaps for {name_ranks(found.awaited)}."
    elif found.waiting:
        headline = f"No full answer: {waiting} in calls that every known member has made."
    else:
        headline = f"{'No full answer' if unsure else 'No hang'}: no dump of the {size} ranks shows a wait."
    notes = list(_notes(dumps, found, missing, None in groups, bool(groups)))
    text = found.report(headline).replace("gave no answer", "left no dump that can be read")
    listed = "".join(f"\n  - {note}" for note in notes)
    if notes:
        text += f"\n\nWhat the dumps cannot show:{listed}"
    if dumps.emulated:
        text += "\n\nThese dumps are from emulated GPUs."
    return Explanation(verdict, size, found.waiting, found.awaited, missing, dumps.emulated, notes, text)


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
    if unlisted:
        yield "They list no group's members, so these are the ranks seen to use it. Some may be missing."
        yield "gloo records no send or recv, and does not say whether a call ended well or timed out."
    if frontier.apart:
        yield "The ranks stop at different calls, as when the dumps are taken at different moments."
    if found.kind == "deadlock":
        yield "They have no threads, so a rank is taken to wait for its unfinished calls."
    elif found.awaited:
        yield "They have no stack of a rank that is in no call. harness.attach() shows that."
    elif found.waiting and not unlisted:
        yield "They have no reduce op or root. If those agree, suspect the network or a GPU."
