"""The race detector against an oracle that knows nothing of clocks, and tries every legal order."""

import itertools
from typing import NamedTuple

import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

STREAMS, SIZE = 3, 4
VIEWS = {
    ":": slice(None),
    ":2": slice(2),
    "2:": slice(2, None),
    "::2": slice(0, None, 2),
    "1::2": slice(1, None, 2),
}
SOURCE = {
    "read": "set_stream(streams[{stream}]); {tensor}[{view}].sum()",
    "write": "set_stream(streams[{stream}]); {tensor}[{view}].fill_(1)",
    "download": "set_stream(streams[{stream}]); pinned[{view}].copy_({tensor}[{view}], non_blocking=True)",
    "upload": "set_stream(streams[{stream}]); {tensor}[{view}].copy_(pinned[{view}], non_blocking=True)",
    "host read": "pinned[{view}].sum()",
    "host write": "pinned[{view}].fill_(2)",
    "record": "events[{other}].record(streams[{stream}])",
    "wait event": "streams[{stream}].wait_event(events[{other}])",
    "wait stream": "streams[{stream}].wait_stream(streams[{other}])",
    "sync event": "events[{other}].synchronize()",
    "sync stream": "streams[{stream}].synchronize()",
}
# By kind: whether it writes to the step's tensor, and to the pinned one. None if it leaves it alone.
WRITES = {
    "read": (False, None),
    "write": (True, None),
    "download": (False, True),
    "upload": (True, False),
    "host read": (None, False),
    "host write": (None, True),
}


class Step(NamedTuple):
    kind: str
    stream: int
    other: int
    tensor: str
    view: str

    def touches(self):
        uses = zip((self.tensor, "pinned"), WRITES.get(self.kind, (None, None)), strict=True)
        cells = range(SIZE)[VIEWS[self.view]]
        return {(name, cell): writes for name, writes in uses if writes is not None for cell in cells}

    def conflicts_with(self, other):
        mine, theirs = self.touches(), other.touches()
        return any(mine[cell] or theirs[cell] for cell in mine.keys() & theirs.keys())


def steps(kinds, stream):
    views = st.sampled_from([*VIEWS])
    drawn = st.builds(Step, st.sampled_from(kinds), st.just(stream), streams, st.sampled_from("aab"), views)
    # A strided copy goes through pageable memory, which the oracle does not have.
    return drawn.filter(lambda step: not (step.kind.endswith("load") and VIEWS[step.view].step))


def waits_and_an_access(stream):
    waits = st.lists(steps([kind for kind in SOURCE if kind not in WRITES], stream), max_size=3)
    return st.builds(lambda waits, access: [*waits, access], waits, steps([*WRITES], stream))


streams = st.integers(0, STREAMS - 1)
programs = st.lists(streams.flatmap(waits_and_an_access), min_size=2, max_size=5).map(
    lambda parts: [step for part in parts for step in part]
)


def races_in_some_order(program):
    """The pairs of lines that conflict, and that some run has ready at one moment."""
    queues, recorded, awaits = [[] for _ in range(STREAMS)], {}, []
    for line, step in enumerate(program):
        wanted = {
            "wait event": recorded.get(step.other, []),
            "sync event": recorded.get(step.other, []),
            "wait stream": queues[step.other],
            "sync stream": queues[step.stream],
        }
        awaits.append(set(wanted.get(step.kind, [])))
        if not step.kind.startswith(("host", "sync")):
            awaits[line] |= set(queues[step.stream])
            queues[step.stream].append(line)
        if step.kind == "record":
            recorded[step.other] = list(queues[step.stream])
    on_host = [line for line in range(len(program)) if not any(line in queue for queue in queues)]
    races, seen, unvisited = set(), set(), [frozenset()]
    while unvisited:
        if (done := unvisited.pop()) in seen:
            continue
        seen.add(done)
        host = min(set(on_host) - done, default=len(program) - 1)  # later lines are not yet launched
        ready = [line for line in range(host + 1) if line not in done and awaits[line] <= done]
        races |= {
            (a, b) for a, b in itertools.combinations(ready, 2) if program[a].conflicts_with(program[b])
        }
        unvisited += [done | {line} for line in ready]
    return races


def races_detected(program):
    from harness.emulation import runtime

    torch.cuda.set_stream(torch.cuda.default_stream())
    torch.cuda.synchronize()
    names = {name: torch.zeros(SIZE, device="cuda") for name in "ab"}
    names["pinned"], names["set_stream"] = torch.zeros(SIZE).pin_memory(), torch.cuda.set_stream
    names["streams"] = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(STREAMS - 1))]
    names["events"] = [torch.cuda.Event() for _ in range(STREAMS)]
    torch.cuda.synchronize()
    found = set()
    runtime.listener.race = lambda *sides: found.add(tuple(side.line.user[1] - 1 for side in sides))
    source = "\n".join(SOURCE[step.kind].format(**step._asdict()) for step in program)
    exec(compile(source, "program.py", "exec"), names)
    return found


def agrees_with_the_oracle(program):
    detected, real = races_detected(program), races_in_some_order(program)
    assert detected <= real
    assert min((later for _, later in detected), default=None) == min((b for _, b in real), default=None)


def test_it_reports_only_real_races_and_always_the_first(ranks):
    def search():
        settings(max_examples=500, derandomize=True, deadline=None)(given(programs)(agrees_with_the_oracle))()

    ranks.run(search, world_size=1, backend="emulated", timeout=280)


def test_the_programs_include_those_that_a_wait_alone_makes_right():
    def needs_its_waits(program):
        without = [step for step in program if not step.kind.startswith("wait")]
        return not races_in_some_order(program) and races_in_some_order(without)

    assert (
        len(find(programs, needs_its_waits, settings=settings(max_examples=1000, phases=[Phase.generate])))
        >= 3
    )
