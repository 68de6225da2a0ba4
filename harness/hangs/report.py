"""The words of the watch's reports."""

from collections.abc import Mapping
from functools import lru_cache

from harness._util.calls import POINT_TO_POINT, ROW_MAJOR
from harness._util.frames import place, show_site
from harness._util.wording import name_ranks, spans
from harness.hangs.judge.ledger import Ledger, Meeting, differences
from harness.hangs.judge.verdict import Absences, States, Waits, pending
from harness.hangs.records import MAKE_GROUP, Call, Doing, RankState, ThreadState
from harness.hangs.screen import short_table, sides_of

_MOST_CALLS = 4  # shown for one rank


def deadlock(ledger: Ledger, states: States, stuck: Waits, world_size: int) -> str:
    wait = "waits" if len(stuck) == 1 else "wait"
    headline = f"Deadlock: {len(stuck)} of {world_size} ranks {wait} for a call that cannot come."
    return _paragraphs(
        headline, picture(ledger, states, world_size), _parting(ledger, stuck, states), _race(ledger, stuck)
    )


def abandoned(ledger: Ledger, states: States, stuck: Waits, world_size: int) -> str:
    headline = f"Deadlock: every rank returned, but {name_ranks(stuck)} started work that can never finish."
    return _paragraphs(headline, picture(ledger, states, world_size), _parting(ledger, stuck, states))


def mismatch(ledger: Ledger, meeting: Meeting, states: States) -> str:
    first = next(iter(meeting.values()))
    kinds = {
        call.rank: call
        for call in {(call.terms, call.splits and call.rank): call for call in meeting.values()}.values()
    }
    names = dict.fromkeys(name for call in kinds.values() for name in differences(call, kinds))
    what = " and ".join(name if name.endswith("s") else f"{name}s" for name in names)
    if first.op == MAKE_GROUP:
        headline = (
            "Mismatch: ranks make different groups at one turn. All must make every group, in one order."
        )
    else:
        headline = f"Mismatch: ranks meet with different {what} at call #{first.position} on {_group(first)}."
    rows = {
        rank: [_arguments(meeting[rank]), *show_site(meeting[rank].site), *_handling(states.get(rank))]
        for rank in sorted(meeting)
    }
    rows |= {rank: ["not there yet"] for rank in first.members if rank not in meeting}
    fix = "The backend ignores strides. Call .contiguous() first." if "memory order" in names else ""
    return _paragraphs(headline, short_table(rows), fix, _drift(ledger, first))


def stall(headline: str, ledger: Ledger, states: States, world_size: int) -> str:
    """For waits that are not proved endless."""
    waits = {rank: calls for rank, calls in pending(ledger, states).items() if calls}
    parting = _parting(ledger, waits, states) if ledger.open else ""
    return _paragraphs(headline, picture(ledger, states, world_size), parting)


def stuck(calls: Mapping[int, Call]) -> str:
    """For ranks whose peers have finished a call that they have not."""
    rows = {
        rank: [f"has not finished {_name(call)}{_at(call)}, though a peer has"]
        for rank, call in calls.items()
    }
    return (
        f"{short_table(rows)}\nLook there for a CUDA error, a kernel that never ends, or a bad GPU."
        if rows
        else ""
    )


def picture(ledger: Ledger, states: States, world_size: int) -> str:
    """Where every rank is."""
    waits, absences = pending(ledger, states), Absences(ledger, states)
    return short_table(
        {
            rank: _whereabouts(ledger, absences, states[rank], waits[rank])
            if rank in states
            else _silent(ledger, rank)
            for rank in range(world_size)
        }
    )


def _paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


_spans = lru_cache(maxsize=1024)(spans)


def _group(call: Call) -> str:
    return f"{call.group} [{_spans(call.members)}]"


def _at(call: Call) -> str:
    return f" at {place(call.site)}" if call.site else ""


def _name(call: Call) -> str:
    if call.op == MAKE_GROUP:
        return f"the making of {_group(call)}"
    if call.first_use:
        return f"the first use of {_group(call)}, by {call.op}"
    return f"{call.op} #{call.position} on {_group(call)}"


def _data(call: Call) -> list[str]:
    terms = dict(call.terms)
    parts = [f"{terms['dtype']}[{str(terms.get('size', '')).strip('()')}]"] if "dtype" in terms else []
    if call.splits:
        parts.append(f"sending {list(call.splits[0])}, expecting {list(call.splits[1])}")
    return parts


def _arguments(call: Call) -> str:
    if call.op == MAKE_GROUP:
        return f"{MAKE_GROUP} of {_group(call)}"
    choices = [
        f"{name} {value}"
        for name, value in call.terms
        if name in ("reduce op", "root") or (name == "memory order" and value != ROW_MAJOR)
    ]
    return ", ".join([call.op, *_data(call), *choices])


def _awaited(absences: Absences, call: Call) -> str:
    if absences.is_held_up(call) or not (missing := absences.of(call)):
        return ", ".join(
            [
                _name(call),
                *_data(call),
                *(["queued behind an earlier call"] if absences.is_held_up(call) else []),
            ]
        )
    anyone = "any of " if call.op == "recv" and not call.needs_all and len(missing) > 1 else ""
    return ", ".join(
        [
            _name(call),
            *_data(call),
            f"for {anyone}{'ranks' if len(missing) > 1 else 'rank'} {_spans(missing)}",
        ]
    )


def _last_call(ledger: Ledger, rank: int) -> str:
    call = ledger.latest.get(rank)
    if call is None or (call.op == MAKE_GROUP and call.group == "world"):
        return "before any call"
    if not call.number:  # only a count is left of it
        return f"having finished {call.position:,} on {_group(call)}"
    return f"after {_name(call)}{_at(call)}"


def _silent(ledger: Ledger, rank: int) -> list[str]:
    if rank in ledger.latest:
        return [f"gave no answer; last heard of {_last_call(ledger, rank)}"]
    return ["gave no answer"]


def _handling(state: RankState | None) -> list[str]:
    threads = state.threads if state and not state.ended else ()
    return [f"while handling {thread.handling}" for thread in threads if thread.handling]


def _whereabouts(ledger: Ledger, absences: Absences, state: RankState, calls: list[Call]) -> list[str]:
    unshown = {call.number: call for call in calls}
    main, *others = state.threads
    lines = []
    if state.ended:
        lines.append(f"{state.ended} {_last_call(ledger, state.rank)}")
    if main.doing is Doing.UNSEEN:
        lines += [] if calls else [f"in no call, {_last_call(ledger, state.rank)}"]
    elif not state.finished:
        lines += _thread(absences, main, unshown, "exiting" if state.ended else "")
    for thread in others:
        if thread.doing is not Doing.IDLE or (state.ended and not state.finished):
            lines += _thread(absences, thread, unshown, f"thread {thread.name!r}")
    for call in list(unshown.values())[:_MOST_CALLS]:
        lines += [f"unfinished: {_awaited(absences, call)}", *show_site(call.site)]
    if len(unshown) > _MOST_CALLS:
        lines.append(f"and {len(unshown) - _MOST_CALLS} more unfinished calls")
    return lines + _handling(state)


def _thread(absences: Absences, thread: ThreadState, unshown: dict[int, Call], prefix: str) -> list[str]:
    call = unshown.pop(thread.call or 0, None)
    if call:
        status = f"waiting in {_awaited(absences, call)}"
    elif thread.keys:
        status = f"waiting for {', '.join(map(repr, thread.keys[:_MOST_CALLS]))} in the store"
    else:
        status = (
            "running or sleeping"
            if thread.doing in (Doing.ACTIVE, Doing.TICKS) and not thread.call
            else "blocked"
        )
    lines = [f"{prefix}: {status}" if prefix else status, *show_site(thread.site)]
    if call and call.site != thread.site:
        lines += ["started at", *show_site(call.site)]
    return lines


def _parting(ledger: Ledger, stuck: Waits, states: States) -> str:
    """The first call that some member did not make, and what that member did instead."""
    lacking = [call for calls in stuck.values() for call in calls if call.slot in ledger.open]
    if not lacking:
        is_queued = any(stuck.values())
        return (
            "Every call has been made, but each waits behind another on some rank's GPU." if is_queued else ""
        )
    first = min(lacking, key=lambda call: (call.number, call.rank))
    unmatched = ledger.unmatched()
    did = {rank: f"came to it{_at(call)}" for rank, call in sorted(ledger.open[first.slot].items())}
    for rank in ledger.missing(first):
        instead = unmatched.get(rank)
        absence = "never came" if rank in states else "may not have come"
        did[rank] = f"went to {_name(instead[0])}{_at(instead[0])}" if instead else absence
    return _paragraphs(f"Ranks first differ at {_name(first)}: {sides_of(did)}.", _drift(ledger, first))


def _drift(ledger: Ledger, call: Call) -> str:
    meeting = ledger.drift.get(call.lane)
    if not meeting:
        return ""
    sides = sides_of({rank: f"at {place(meeting[rank].site)}" for rank in sorted(meeting)})
    return f"They have met from different lines since {_name(next(iter(meeting.values())))}: {sides}."


def _race(ledger: Ledger, stuck: Waits) -> str:
    """A first use is a race only if its absent member is itself held up, not if it has left."""
    firsts = {call.slot: call for calls in stuck.values() for call in calls if call.first_use}
    racing = [call for call in firsts.values() if any(rank in stuck for rank in ledger.missing(call))]
    if not racing:
        return ""
    groups = sorted({_group(call) for call in racing})[:_MOST_CALLS]
    lines = [
        f"This is a first-use race on {' and '.join(groups)}.",
        "A lazy group blocks its first caller until every member arrives, even with async_op=True.",
        "Call harness.warm_up(mesh) as soon as the mesh is made.",
        "If it still hangs after that, the order of the calls is itself at fault.",
    ]
    if any(call.op in POINT_TO_POINT for call in racing):
        lines.append(
            "A lone send or recv has a communicator of its own: after warm_up, use batch_isend_irecv."
        )
    return "\n".join(lines)
