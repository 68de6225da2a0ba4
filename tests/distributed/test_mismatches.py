"""Calls that do not fit together are a Mismatch, before gloo aborts or returns garbage."""

import re
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from expecttest import assert_expected_inline

import harness
from tests.support.programs import assert_names_its_lines, cold_mesh, ones, total


def operations(rank):
    if rank:
        dist.broadcast(ones(), 0)  # <-
    else:
        total()  # <-


def sizes(rank):
    dist.all_reduce(ones(4 + rank))  # <-


def gathered_sizes(rank):
    dist.all_gather([ones(1 + rank) for _ in range(4)], ones(1 + rank))  # <-


def dtypes(rank):
    dist.all_reduce(ones(dtype=torch.int32 if rank == 3 else torch.float32))  # <-


def reduce_ops(rank):
    total(op=dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)  # <-


def average_against_sum(rank):
    total(op=dist.ReduceOp.AVG if rank else dist.ReduceOp.SUM)  # <-


def functional_reduce_ops(rank):
    functional.all_reduce(ones(), "min" if rank else "max", dist.group.WORLD).item()  # <-


def roots(rank):
    dist.broadcast(ones(), rank // 2)  # <-


def splits(rank):
    dist.all_to_all_single(ones(4), ones(4 + rank), [1] * 4, [1 + rank, 1, 1, 1])  # <-


def send_and_receive(rank):
    if rank == 0:
        dist.send(ones(8), 1)  # <-
    elif rank == 1:
        dist.recv(ones(2), 0)  # <-


def receive_from_any(rank):
    hosts = dist.new_group(backend="gloo")  # NCCL has no such receive
    if rank == 0:
        dist.send(torch.ones(1), 1, hosts)  # <-
    elif rank == 1:
        dist.recv(torch.ones(1, dtype=torch.int32), group=hosts)  # <-


def coalesced_sizes(rank):
    functional.all_reduce_coalesced([ones(1 + rank), ones(4 - rank)], "sum", dist.group.WORLD)  # <-


def with_a_mocked_world_size(rank):
    dist.get_world_size = lambda group=None: 1
    dist.all_reduce(ones(1 + rank), group=dist.new_group())  # <-


def with_sleep_mocked(rank):
    time.sleep = lambda seconds: None
    dtypes(rank)


def beside_a_heartbeat(rank):
    def beat(group):
        while True:
            dist.all_reduce(torch.ones(1), group=group)
            time.sleep(0.01)

    threading.Thread(target=beat, args=(dist.new_group(backend="gloo"),), daemon=True).start()
    dtypes(rank)


def each_pair_makes_only_its_own_group(rank):
    dist.new_group([0, 1] if rank < 2 else [2, 3])  # <-


def shapes_of_the_grid(rank):
    cold_mesh(replicate=2, shard=2) if rank else dist.new_group([0, 1, 2])  # <-


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (operations, "different operations"),
        (sizes, "different sizes"),
        (gathered_sizes, "different sizes"),
        (dtypes, "different dtypes"),
        (reduce_ops, "different reduce ops"),
        (average_against_sum, "different reduce ops"),
        (functional_reduce_ops, "different reduce ops"),
        (roots, "different roots"),
        (splits, "different split sizes"),
        (send_and_receive, "different sizes"),
        (receive_from_any, "different dtypes"),
        (coalesced_sizes, "different sizes"),
        (with_a_mocked_world_size, "different sizes"),
        (each_pair_makes_only_its_own_group, "different groups"),
        (shapes_of_the_grid, "different groups"),
    ],
)
def test_is_a_mismatch(ranks, program, words, capfd):
    with pytest.raises(harness.Mismatch, match=words) as caught:
        ranks.run(lambda: program(dist.get_rank()), world_size=4, timeout=30)
    assert_names_its_lines(caught.value, program)
    assert "EnforceNotMet" not in capfd.readouterr().err


@pytest.mark.parametrize("fault", [dtypes, with_sleep_mocked, beside_a_heartbeat])
def test_no_rank_goes_on_with_the_garbage(ranks, tmp_path, fault):
    def program():
        fault(dist.get_rank())
        (tmp_path / "went on").touch()

    with pytest.raises(harness.Mismatch):
        ranks.run(program, world_size=4, backend="gloo")
    assert not (tmp_path / "went on").exists()


def test_unwatched_gloo_passes_the_same_fault_in_silence(ranks):
    assert ranks.run(lambda: dtypes(dist.get_rank()), world_size=4, backend="gloo", watch=False) == [None] * 4


def test_the_report_shows_each_side(ranks):
    def program():
        dist.reduce(torch.ones(64 if dist.get_rank() == 1 else 8), 2)

    with pytest.raises(harness.Mismatch) as caught:
        ranks.run(program, world_size=3, backend="gloo", lazy_groups=True)
    assert_expected_inline(
        re.sub(r"\S*test_mismatches.py:\d+", "FILE", str(caught.value)),
        """\
Mismatch: ranks meet with different sizes at call #1 on world [0-2].

  ranks 0, 2  reduce, float32[8], reduce op SUM, root 2
              FILE in program    dist.reduce(torch.ones(64 if dist.get_rank() == 1 else 8), 2)
  rank 1      reduce, float32[64], reduce op SUM, root 2
              FILE in program    dist.reduce(torch.ones(64 if dist.get_rank() == 1 else 8), 2)""",
    )


@pytest.mark.parametrize(
    "call", [dist.all_reduce, lambda table: dist.broadcast(table, 0)], ids=["sum", "copy"]
)
def test_memory_that_lies_in_different_orders(ranks, call):
    def program(transposed):
        call(ones(2, 3) if dist.get_rank() not in transposed else ones(3, 2).t())

    ranks.run(program, {0, 1}, backend="gloo")
    with pytest.raises(harness.Mismatch, match=r"(?s)different memory orders.*contiguous"):
        ranks.run(program, {1}, backend="gloo")
