"""Describes a call as the judge needs it, less what changes each time that it is made."""

import functools

from harness._util.calls import GAPS, POINT_TO_POINT
from harness.hangs.rank.gate import Claim, claims_of
from harness.hangs.records import MAKE_GROUP, Call
from harness.intercept.chain import Creation, Use

Pattern = tuple[Call, tuple[Claim, ...]]


@functools.lru_cache(maxsize=1024)  # programs repeat themselves
def of_call(use: Use, label: str, tangled: bool) -> Pattern:
    rank, group, made = use.group.world[0], use.group, use.signature
    lane, members, needs_all = f"{group.key} {use.transport.name}", group.members, made.needs_all
    if made.op in POINT_TO_POINT:
        source, target = (rank, use.peer) if made.op == "send" else (use.peer, rank)
        lane = f"{lane} {source}>{target} tag {use.tag}"
        if use.transport.queues and use.is_pair:
            lane += " alone"  # on a communicator apart from the batches'
        if use.peer is not None:
            members, needs_all = tuple(sorted({rank, use.peer})), True
    terms = tuple((name, f"{GAPS} on rank {rank}" if value == GAPS else value) for name, value in made.terms)
    call = Call(
        rank,
        number=0,
        lane=lane,
        position=0,
        members=members,
        op=made.op,
        group=label,
        terms=() if tangled else terms,  # which send it will meet is not certain
        site=use.site,
        needs_all=needs_all,
        queued=use.transport.queues,
        splits=made.splits,
    )
    return call, claims_of(call)


def of_creation(made: Creation) -> Pattern:
    terms = (("members", made.members),)
    call = Call(
        made.world[0], 0, f"make {made.key}", 0, made.members, MAKE_GROUP, made.label, terms, made.site
    )
    return call._replace(queued=made.spins), claims_of(call)


def of_first_use(use: Use, members: tuple[int, ...]) -> Pattern:
    lane = f"first use {use.group.key} {members if use.is_pair else ''}"
    call = of_call(use, use.group.label, False)[0]
    return call._replace(
        lane=lane, members=members, terms=(), splits=None, needs_all=True, first_use=True
    ), ()
