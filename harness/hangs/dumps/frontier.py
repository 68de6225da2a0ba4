"""Picks out of the ranks' histories the few calls that matter: where they part, and where they stop."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from harness._util.calls import POINT_TO_POINT, compact
from harness.hangs.dumps.history import CallSequence, End, History
from harness.hangs.judge.ledger import Ledger
from harness.hangs.records import Call, Queued

_MOST_POSITIONS = 8  # of one lane: what is queued behind these adds nothing


@dataclass
class Frontier:
    ledger: Ledger = field(default_factory=Ledger)
    queued: dict[int, list[Queued]] = field(default_factory=lambda: defaultdict(list))
    guessed: set[str] = field(default_factory=set)  # groups whose members are only those seen to use them
    forgetful: set[int] = field(default_factory=set)  # ranks that may have come to a call, and dropped it
    unsure: set[int] = field(default_factory=set)  # ranks for which the dumps prove no wait, or no absence
    stuck: dict[int, Call] = field(default_factory=dict)  # by rank: a call that only it has not finished
    apart: bool = False  # ranks stop at different calls, but none is seen to wait


def frontier_of(histories: Mapping[int, History], world_size: int, held: Collection[int] | None) -> Frontier:
    """`held` are the ranks that are seen to wait, or to have failed in a call. Dumps do not say."""
    frontier, (lanes, unaligned), latest = Frontier(), _by_lane(histories), dict[int, Call]()
    members = {key: _members(by_rank, world_size, frontier) for key, by_rank in lanes.items()}
    for key, by_rank in lanes.items():
        for rank, lane in by_rank.items():
            recency = max(lane.numbers[-1:], default=0), lane.last
            if recency > ((latest[rank].number, latest[rank].position) if rank in latest else (0, 0)):
                latest[rank] = _call(rank, key, lane, lane.last, members[key])

    meetings, waiting = [], defaultdict[int, list[Call]](list)
    for key, by_rank in lanes.items():
        absent = [rank for rank in members[key] if rank in histories and rank not in by_rank]
        reached = 0 if absent else min(lane.last for lane in by_rank.values())
        # A live rank's last call is taken to be open only if a silent member may have missed it.
        may_be_open = held is None or len(by_rank) + len(absent) < len(members[key])
        open_at = {
            rank: _unfinished(
                lane,
                reached,
                may_be_open and rank in latest and latest[rank].lane == key,
                None if held is None else rank in held,
            )
            for rank, lane in by_rank.items()
        }
        positions = sorted({position for each in open_at.values() for position in each})[:_MOST_POSITIONS]
        forgetful = [rank for rank in absent if histories[rank].wrapped]
        if positions and held is None and key not in unaligned:
            frontier.unsure.update(_may_have_come(histories, by_rank, absent, positions[-1]))
        if not positions:
            frontier.apart |= (
                not forgetful
                and not any(histories[rank].filtered for rank in absent)
                and any(lane.last > reached for lane in by_rank.values())
            )
        elif len(by_rank) == len(members[key]):
            positions += _drift(by_rank, positions[0])
        elif held is None and key not in unaligned:
            frontier.forgetful.update(forgetful)
        for position in sorted({*_disagreement(by_rank), *positions}):
            there = {rank: lane for rank, lane in by_rank.items() if position <= lane.last}
            meetings.append([_call(rank, key, lane, position, members[key]) for rank, lane in there.items()])
            for call in meetings[-1]:
                if position in open_at[call.rank]:
                    waiting[call.rank].append(call)

    for calls in sorted(meetings, key=lambda calls: max(call.number for call in calls)):
        for call in calls:
            frontier.ledger.add(call)
    frontier.ledger.latest = latest
    for rank, calls in waiting.items():
        calls.sort(key=lambda call: call.number)
        frontier.queued[rank] = list(_in_line(calls, frontier.ledger, histories[rank].batches))
    if held is None:  # a live rank that stays as it is shows that its first call lacks a peer
        firsts = {rank: queued[0] for rank, queued in frontier.queued.items()}
        for rank, queued in frontier.queued.items():
            if any(each.call.lane in unaligned for each in queued if each.batch == firsts[rank].batch):
                frontier.unsure.add(rank)
        frontier.stuck = dict(_stuck(firsts, lanes))
    return frontier


def _by_lane(histories: Mapping[int, History]) -> tuple[dict[str, dict[int, CallSequence]], set[str]]:
    """Also gives the pairs whose messages cannot be numbered. NCCL buffers a small send, which then ends
    before its recv, so the first in flight on one side need not be the first on the other."""
    lanes, unaligned = defaultdict[str, dict[int, CallSequence]](dict), set()
    with_messages = {key for history in histories.values() for key in history.with_messages}
    lossy = {rank for rank, history in histories.items() if history.wrapped or history.filtered}
    for rank, history in sorted(histories.items()):
        for key, lane in history.lanes.items():
            is_a_pair = lane.queued and lane.shapes and lane.shapes[0].op in POINT_TO_POINT
            if is_a_pair and lossy.intersection(lane.members or ()):
                unaligned.add(key)
                lane = _in_flight(lane)
            if lane.shapes or not (is_a_pair or key in with_messages):
                lanes[key][rank] = lane
    return lanes, unaligned


def _in_flight(lane: CallSequence) -> CallSequence:
    left = CallSequence(lane.group, lane.members, lane.queued, 1)
    for shape, number, end in zip(lane.shapes, lane.numbers, lane.ends, strict=True):
        if end != End.FINISHED:
            left.add(shape._replace(terms=()), number, End(end))
    return left


def _may_have_come(
    histories: Mapping[int, History], by_rank: Mapping[int, CallSequence], absent: list[int], position: int
) -> Iterator[int]:
    """The members that seem not to have made a call, but whose dumps could have left it out."""
    yield from (rank for rank in absent if histories[rank].wrapped or histories[rank].filtered)
    for rank, lane in by_rank.items():
        if lane.last < position and not lane.shapes and not histories[rank].counted:
            yield rank
        elif lane.last < position and lane.shapes and histories[rank].filtered and not lane.ends[-1]:
            yield rank  # its last entry is the leftover of a batch


def _stuck(
    firsts: Mapping[int, Queued], lanes: Mapping[str, Mapping[int, CallSequence]]
) -> Iterator[tuple[int, Call]]:
    """Ranks whose oldest unfinished call is a collective that a peer has finished, and nobody holds up."""
    by_slot = defaultdict(list)
    for first in firsts.values():
        by_slot[first.call.slot].append(first.call)
    for (key, position), calls in by_slot.items():
        call, own = calls[0], {call.rank for call in calls}
        others = [lane for rank, lane in lanes[key].items() if rank not in own]
        reached = max(lanes[key][rank].last for rank in own)
        done = [
            lane for lane in others if _has_finished(lane, position) and (lane.shapes or lane.last <= reached)
        ]
        is_alone = len(done) + len(own) == len(call.members)
        if done and call.queued and call.op not in POINT_TO_POINT and (is_alone or call.needs_all):
            yield from ((each.rank, each) for each in calls)


def _has_finished(lane: CallSequence, position: int) -> bool:
    return position < lane.first or (
        position <= lane.last and lane.ends[position - lane.first] == End.FINISHED
    )


def _members(by_rank: Mapping[int, CallSequence], world_size: int, frontier: Frontier) -> Sequence[int]:
    lane = next(iter(by_rank.values()))
    if lane.members:
        return lane.members
    if lane.group == "world":
        return range(world_size)
    frontier.guessed.add(lane.group)
    return compact(list(by_rank))


def _call(rank: int, key: str, lane: CallSequence, position: int, members: Sequence[int]) -> Call:
    if (index := position - lane.first) < 0:  # it came, but has since dropped the record
        return Call(rank, 0, key, position, members, "call", lane.group)
    op, terms, site, needs_all, first_use = lane.shapes[index]
    number = lane.numbers[index]
    return Call(
        rank, number, key, position, members, op, lane.group, terms, site, needs_all, first_use, lane.queued
    )


def _unfinished(lane: CallSequence, reached: int, is_latest: bool, is_held: bool | None) -> list[int]:
    """`reached` is the last position that every member which answers has come to."""
    if (index := lane.ends.find(End.UNFINISHED)) >= 0:
        found = [
            at for at in range(index, len(lane.ends))[:_MOST_POSITIONS] if lane.ends[at] == End.UNFINISHED
        ]
        return [lane.first + at for at in found]
    if not lane.ends or lane.ends[-1] != End.UNKNOWN:
        return []
    if is_held is None:  # a rank that times out makes no further call, and is one ahead of the absent
        return [lane.last] if is_latest and lane.last == reached + 1 and lane.shapes[-1].needs_all else []
    ahead = list(range(max(reached + 1, lane.first), lane.last + 1)[:_MOST_POSITIONS])
    return (ahead or ([lane.last] if is_latest else [])) if is_held else []


def _disagreement(by_rank: Mapping[int, CallSequence]) -> list[int]:
    """The first position at which members have different terms."""
    distinct = {(lane.first, *map(id, lane.shapes)): lane for lane in by_rank.values()}
    terms: dict[int, object] = {}
    return sorted(
        position
        for lane in distinct.values()
        for position, shape in enumerate(lane.shapes, lane.first)
        if shape.terms and terms.setdefault(position, shape.terms) != shape.terms
    )[:1]


def _drift(by_rank: Mapping[int, CallSequence], stop: int) -> list[int]:
    """Where the members began to meet from different lines, if they have done so ever since."""
    start, oldest = stop, max(lane.first for lane in by_rank.values())
    if stop > min(lane.last for lane in by_rank.values()) + 1:
        return []
    while (
        start > oldest
        and len({lane.shapes[start - 1 - lane.first].site[:1] for lane in by_rank.values()}) > 1
    ):
        start -= 1
    return [start] if start < stop else []


def _in_line(calls: list[Call], ledger: Ledger, batches: Mapping[int, int]) -> Iterator[Queued]:
    """No record has the streams. A call that all have made, and that does not end, is behind another."""
    last_in: dict[str, int] = {}
    previous = 0
    for batch, members in groupby(calls, key=lambda call: batches.get(call.number, call.number)):
        for call in (together := list(members)):
            before = last_in.get(call.lane) or (call.slot not in ledger.open and previous)
            yield Queued(call, (before,) if before and call.queued else (), batch)
        last_in |= {call.lane: call.number for call in together}
        previous = together[-1].number
