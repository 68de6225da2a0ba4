"""A simple world of ranks that run random programs: the truth that verdicts are tested against."""

from collections import Counter, defaultdict
from typing import NamedTuple

from hypothesis import strategies as st

from harness.hangs.judge.ledger import Ledger
from harness.hangs.records import Call, Doing, RankState, ThreadState


class Step(NamedTuple):
    lane: str
    members: tuple
    op: str
    size: int = 1
    blocks: bool = True  # if not, it is waited for at the program's end
    seen: bool = True  # if not, its wait is inside C++


@st.composite
def programs(draw, mismatched=False):
    """A list of threads for each rank. It starts correct, and is then perhaps damaged."""
    size = draw(st.integers(2, 5))
    subsets = st.lists(st.integers(0, size - 1), min_size=2, unique=True).map(
        lambda ranks: tuple(sorted(ranks))
    )
    groups = draw(st.lists(subsets, min_size=1, max_size=3))
    steps = [[] for _ in range(size)]
    for _ in range(draw(st.integers(1, 8))):
        index = draw(st.integers(0, len(groups) - 1))
        lane, members, op = (
            f"g{index}",
            groups[index],
            draw(st.sampled_from(["all_reduce", "broadcast", "send"])),
        )
        if op == "send":
            lane, members = f"{lane} pair", members[:2]
        for rank in members:
            own = "recv" if op == "send" and rank == members[1] else op
            steps[rank].append(
                Step(f"{lane} {op}", members, own, blocks=draw(st.booleans()), seen=draw(st.booleans()))
            )
    for _ in range(draw(st.integers(0, 3))):
        victim = steps[draw(st.integers(0, size - 1))]
        if victim:
            step = victim.pop(draw(st.integers(0, len(victim) - 1)))
            if mismatched:
                step = step._replace(size=2)
            if mismatched or draw(st.booleans()):
                victim.insert(draw(st.integers(0, len(victim))), step)
    side_lane = f"g{draw(st.integers(0, 3))} "
    threaded = draw(st.sets(st.integers(0, size - 1)))
    return [
        [[step for step in own if step.lane.startswith(side_lane) == side] for side in (False, True)]
        if rank in threaded
        else [own]
        for rank, own in enumerate(steps)
    ]


class Thread:
    def __init__(self, rank, steps):
        self.rank, self.steps = rank, list(steps)
        self.awaiting = None  # (call, whether the wait is seen)
        self.deferred = []

    @property
    def finished(self):
        return not (self.steps or self.awaiting or self.deferred)


class World:
    def __init__(self, program):
        self.size = len(program)
        self.threads = [Thread(rank, steps) for rank, threads in enumerate(program) for steps in threads]
        self.ledger = Ledger()
        self.made = defaultdict(list)  # by rank
        self.arrived = defaultdict(dict)  # by slot: each rank's size
        self.positions = Counter()

    def is_complete(self, call):
        arrived = self.arrived[call.slot]
        if call.op == "broadcast":  # needs only the root, so it can finish without every member
            return call.members[0] in arrived
        return len(arrived) == len(call.members)

    def movable(self):
        return [
            thread
            for thread in self.threads
            if not thread.finished and (not thread.awaiting or self.is_complete(thread.awaiting[0]))
        ]

    def move(self, thread):
        if thread.awaiting:
            thread.awaiting = None
        elif thread.steps:
            step = thread.steps.pop(0)
            waiting = self.issue(thread.rank, step), step.seen
            if step.blocks:
                thread.awaiting = waiting
            else:
                thread.deferred.append(waiting)
        else:
            thread.awaiting = thread.deferred.pop(0)

    def issue(self, rank, step):
        self.positions[rank, step.lane] += 1
        position, number = self.positions[rank, step.lane], len(self.made[rank]) + 1
        terms = (("size", step.size),)
        call = Call(
            rank,
            number,
            step.lane,
            position,
            step.members,
            step.op,
            terms=terms,
            needs_all=step.op != "broadcast",
        )
        self.made[rank].append(call)
        self.arrived[call.slot][rank] = step.size
        self.ledger.add(call)
        return call

    def run_to_rest(self):
        while movable := self.movable():
            self.move(movable[0])

    def waiting_ranks(self):
        return {thread.rank for thread in self.threads if not thread.finished}

    def has_disagreement(self):
        return any(len(set(sizes.values())) > 1 for sizes in self.arrived.values())

    def states(self):
        movable = self.movable()

        def state_of(thread):
            if thread.finished:
                return ThreadState("", Doing.IDLE)
            if thread in movable:
                return ThreadState("", Doing.ACTIVE)
            call, seen = thread.awaiting
            return ThreadState("", Doing.WAITS, call=call.number) if seen else ThreadState("", Doing.BLOCKED)

        states = {}
        for rank in range(self.size):
            threads = [thread for thread in self.threads if thread.rank == rank]
            states[rank] = RankState(
                rank,
                len(self.made[rank]),
                tuple(map(state_of, threads)),
                unfinished=frozenset(call.number for call in self.made[rank] if not self.is_complete(call)),
                ended="returned" if threads[0].finished else None,
                finished=all(thread.finished for thread in threads),
            )
        return states
