"""Seeded delays find a race that plain runs miss, and the seed brings it back."""

import time

import torch
import torch.distributed as dist


def assumes_arrival_order():
    """Rank 0 takes results as they come, and relies on rank 1's being first, as it nearly always is."""
    if dist.get_rank() == 0:
        assert [dist.recv(torch.zeros(1)), dist.recv(torch.zeros(1))] == [1, 2], "results swapped"
        return
    if dist.get_rank() == 2:
        time.sleep(0.1)  # more work
    dist.send(torch.ones(1), 0)


def failures(ranks, schedules):
    failed = []
    for schedule in schedules:
        try:
            ranks.run(
                assumes_arrival_order, world_size=3, backend="gloo", lazy_groups=False, schedule=schedule
            )
        except AssertionError:
            failed.append(schedule)
    return failed


def test_a_rare_race_is_found_within_twenty_schedules_and_replayed(ranks):
    assert failures(ranks, [None] * 8) == []
    found = next((schedule for schedule in range(1, 21) if failures(ranks, [schedule])), None)
    assert found
    assert len(failures(ranks, [found] * 10)) >= 9
