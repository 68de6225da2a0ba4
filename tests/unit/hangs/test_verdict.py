"""The verdict, as a pure function: against a simulator, and on the cases that need a GPU to happen."""

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from harness.hangs import report
from harness.hangs.judge import verdict
from harness.hangs.judge.ledger import Ledger
from harness.hangs.records import Call, Doing, Queued, RankState, ThreadState
from tests.unit.hangs.simulator import World, programs

THOROUGH = settings(max_examples=max(300, settings().max_examples))


def judge(world):
    return set(verdict.deadlocked(world.ledger, world.states(), world.size))


def at_rest(program):
    world = World(program)
    world.run_to_rest()
    return world


@THOROUGH
@given(programs())
def test_no_deadlock_is_missed(program):
    world = at_rest(program)
    assert judge(world) == world.waiting_ranks()
    if stuck := verdict.deadlocked(world.ledger, world.states(), world.size):
        assert report.deadlock(world.ledger, world.states(), stuck, world.size).startswith(
            f"Deadlock: {len(stuck)} of"
        )


@THOROUGH
@given(programs(), st.randoms(use_true_random=False))
def test_at_no_moment_is_a_rank_accused_that_will_move_again(program, random):
    world, accused = World(program), set()
    while movable := world.movable():
        accused |= judge(world)
        thread = random.choice(movable)
        assert thread.rank not in accused
        world.move(thread)


@given(programs(mismatched=True))
def test_a_mismatch_is_found_exactly_when_members_disagree(program):
    world = at_rest(program)
    assert (world.ledger.mismatch is not None) == world.has_disagreement()


@pytest.mark.parametrize("hangs", [True, False])
def test_the_simulator_makes_programs_of_both_kinds(hangs):
    assert find(programs(), lambda program: bool(at_rest(program).waiting_ranks()) == hangs)


def test_the_ledger_forgets_what_has_matched():
    ledger = Ledger()
    for position in range(1, 10_001):
        for rank in 0, 1:
            ledger.add(
                Call(rank, position, "world", position, (0, 1), "barrier", site=(("a.py", rank, "f"),))
            )
    assert max(len(part) for part in vars(ledger).values() if isinstance(part, dict)) <= 2


def one_rank_waits(*threads, on_device=False, **state):
    """Rank 0 has made call 1, which matched, and call 2. Rank 1 returned after call 1."""
    ledger = Ledger()
    for rank, number in (0, 1), (1, 1), (0, 2):
        ledger.add(Call(rank, number, "world", number, (0, 1), "all_reduce", queued=on_device))
    states = {
        0: RankState(0, 2, tuple(ThreadState("", *thread) for thread in threads), frozenset({2}))._replace(
            **state
        ),
        1: RankState(1, 1, (ThreadState("", Doing.IDLE),), ended="returned", finished=True),
    }
    return bool(verdict.deadlocked(ledger, states, 2))


WAITS, PARKED, TICKS, BLOCKED = (Doing.WAITS, (), 2), (Doing.PARKED,), (Doing.TICKS,), (Doing.BLOCKED,)


def test_bystanders_matter_only_if_one_could_wake_another():
    assert one_rank_waits(WAITS, PARKED)
    assert one_rank_waits(WAITS, TICKS)
    assert not one_rank_waits(WAITS, PARKED, TICKS)


@pytest.mark.parametrize("doubt", [{"busy": True}, {"expiring": frozenset({2})}, {"calls": 1}], ids=str)
def test_any_doubt_acquits(doubt):
    assert not one_rank_waits(WAITS, **doubt)


def test_on_a_device_a_rank_hangs_later_than_its_call():
    assert one_rank_waits(BLOCKED, on_device=True)
    assert one_rank_waits((Doing.IDLE,), on_device=True, ended="returned")  # in its last synchronize
    assert not one_rank_waits((Doing.ACTIVE,), on_device=True)


def test_only_a_device_can_queue_a_matched_call_behind_an_unmatched_one():
    on_the_matched_call = Doing.WAITS, (), 1
    matched, unmatched = (Call(0, number, "world", number, (0, 1), "all_reduce") for number in (1, 2))
    behind = {"queued": (Queued(matched, behind=(2,), batch=1), Queued(unmatched, batch=2))}
    assert one_rank_waits(on_the_matched_call, on_device=True, **behind)
    assert not one_rank_waits(on_the_matched_call)


@pytest.mark.parametrize(("needs_all", "stuck"), [(True, {0}), (False, set())])
def test_a_free_member_can_serve_only_a_call_that_needs_few(needs_all, stuck):
    ledger = Ledger()
    ledger.add(Call(0, 1, "world", 1, (0, 1, 2), "recv", needs_all=needs_all))
    states = {
        0: RankState(0, 1, (ThreadState("", Doing.WAITS, call=1),), frozenset({1})),
        1: RankState(1, 0, (ThreadState("", Doing.IDLE),), ended="returned", finished=True),
        2: RankState(2, 0, (ThreadState("", Doing.ACTIVE),)),
    }
    assert set(verdict.deadlocked(ledger, states, 3)) == stuck
