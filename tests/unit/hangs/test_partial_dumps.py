"""Dumps as real jobs leave them: filtered, wrapped, taken at different moments, or not at all."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.hangs.dumps.explanation import explain
from harness.hangs.dumps.flight_recorder import history_of
from harness.hangs.dumps.folder import Dumps, read_folder
from tests.support.dumps import Recorder, entry, write

GROUPS = [[0, 1, 2, 3], [0, 1], [2, 3], [0, 2], [1, 3]]


def explained(dumps):
    return explain(Dumps({rank: history_of(dump, rank) for rank, dump in dumps.items()}))


def after_some_steps():
    ranks = [Recorder(rank, GROUPS) for rank in range(4)]
    for each in ranks:
        for group in each.own * 1000:
            each.collective(group)
    return ranks


@pytest.mark.parametrize("only_active", [False, True])
def test_a_rank_whose_peer_has_finished_its_call_is_at_fault(only_active):
    ranks = after_some_steps()
    ranks[2].collective(2), ranks[3].collective(2, done=False)
    ranks[0].collective(1), ranks[1].collective(1)
    ranks[0].collective(3), ranks[2].collective(3)
    for rank, group in (1, 4), (0, 0), (2, 0):
        ranks[rank].collective(group, done=False)
    found = explained({each.rank: each.dump(only_active) for each in ranks})
    assert (found.verdict, found.awaited, found.waiting) == ("hang", [3], [0, 1, 2])
    assert "rank 3 is stuck on the GPU" in found.report


def test_a_rank_with_no_active_call_has_still_made_its_calls():
    ranks = after_some_steps()
    for each in ranks[:3]:
        each.collective(0, done=False)
    found = explained({each.rank: each.dump(only_active=True) for each in ranks})
    assert (found.verdict, found.awaited) == ("hang", [3])
    assert [words for words in ("before any call", "wrapped") if words in found.report] == []


@pytest.mark.parametrize("ring", [2, 2000])
def test_a_send_that_was_buffered_is_no_mismatch(ring):
    sender, receiver = Recorder(0, [[0, 1]]), Recorder(1, [[0, 1]])
    for each in sender, receiver, sender, receiver:
        each.collective(0)
    sender.messages(0, [("send", 1, 1)])
    sender.messages(0, [("send", 1, 10**6)], done=False)
    receiver.messages(0, [("recv", 0, 1)], done=False)
    assert explained({0: sender.dump(ring=ring), 1: receiver.dump(ring=ring)}).verdict in (
        "hang",
        "inconclusive",
    )


def test_gloo_dumps_do_not_show_that_the_highest_rank_is_there():
    calls = [entry(n, ("0", "default_pg"), n + 1) | {"profiling_name": "gloo:all_reduce"} for n in range(2)]
    dump = {"version": "2.10", "entries": [each | {"state": "scheduled"} for each in calls]}
    assert explained({0: dump, 1: dump}).verdict == "inconclusive"
    heading = {"pg_config": {"": {"name": "", "desc": "", "ranks": "[0, 1, 2]"}}}
    assert explained({0: dump | heading, 1: dump | heading}).without_dump == [2]


@pytest.mark.parametrize("field", ["process_group", "input_sizes", "frames", "record_id"])
def test_a_small_file_that_unfolds_is_refused(tmp_path, field):
    nested = ()
    for _ in range(40):
        nested = nested, nested
    dump = {"version": "2.10", "entries": [entry(0, ("0", "default_pg"), 1) | {field: nested}]}
    assert len(pickle.dumps(dump)) < 2000
    with pytest.raises(ValueError, match="cannot be read"):
        read_folder(write(tmp_path, [(0, dump)]))


@st.composite
def operations(draw):
    """What each rank does for one operation of the job."""
    group, size = draw(st.integers(0, len(GROUPS) - 1)), draw(st.integers(1, 3))
    kind = draw(st.sampled_from(["all_reduce", "broadcast", "message", "batch", "exchange"]))
    if kind in ("all_reduce", "broadcast"):
        return dict.fromkeys(GROUPS[group], ("collective", group, kind, size))
    one, other, *_ = draw(st.permutations(GROUPS[group]))
    parts = {one: [("send", other, size)], other: [("recv", one, size)]}
    if kind == "exchange":
        parts[one].append(("recv", other, size + 1)), parts[other].append(("send", one, size + 1))
    return {rank: ("messages", group, own, kind != "message") for rank, own in parts.items()}


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(st.lists(operations(), min_size=1, max_size=14), st.data())
def test_a_healthy_job_never_shows_a_deadlock_or_a_mismatch(job, data):
    """All ranks follow one order, so the job is healthy wherever each of them has got to."""
    dumps = {}
    for rank in data.draw(st.sets(st.integers(0, 3), min_size=1)):
        recorder, calls = Recorder(rank, GROUPS), [each[rank] for each in job if rank in each]
        made = data.draw(st.integers(0, len(calls)))
        finished = data.draw(st.integers(0, made))
        for number, (method, *arguments) in enumerate(calls[:made]):
            getattr(recorder, method)(*arguments, done=number < finished)
        dumps[rank] = recorder.dump(data.draw(st.booleans()), data.draw(st.sampled_from([2000, 1, 2, 3, 5])))
    found = explained(dumps)
    assert found.verdict not in ("deadlock", "mismatch"), found.report


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["all_reduce", "broadcast"]), st.integers(1, 2), st.integers(1, 2)))
)
def test_a_call_that_breaks_the_pattern_of_a_loop_keeps_its_own_size_and_line(calls):
    entries = [entry(n, ("0", "default_pg"), n + 1, *call) for n, call in enumerate(calls)]
    lanes = history_of({"version": "2.10", "entries": entries}, 0).lanes.values()
    shapes = [shape for lane in lanes for shape in lane.shapes]
    assert [(shape.op, dict(shape.terms)["size"], shape.site[0][1]) for shape in shapes] == calls
