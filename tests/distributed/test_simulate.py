"""A few ranks of a large world can be played on one machine."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import harness
from harness import plan_mesh
from harness.mesh.plan import REPLICATE, SHARD, TENSOR


def test_the_largest_world_on_three_axes():
    simulation = harness.simulate(plan_mesh(16_384, replicate=32, tensor=8))
    assert list(simulation.ranks) == [0, 10_239, 16_383]
    last = simulation.ranks[16_383]
    assert last.coordinate == (31, 63, 7)
    assert last.groups[TENSOR] == list(range(16_376, 16_384))
    assert last.groups[SHARD] == list(range(15_879, 16_384, 8))
    assert last.groups[REPLICATE] == list(range(511, 16_384, 512))
    assert last.shards["net.blocks.0.qkv.weight"] == (6 * 16_384 // 64 // 8, 10)
    assert [rank.shards["net.embed.weight"] for rank in (simulation.ranks[0], last)] == [(1, 10), (0, 10)]
    assert str(simulation).startswith("Simulated ranks 0, 10239, 16383 of 16384")
    assert "no numbers were checked" in str(simulation)


def test_it_catches_sharding_over_the_wrong_axis():
    with pytest.raises(
        AssertionError, match=r"Simulated as rank 700 of 1024: weight is split over the ranks"
    ):
        harness.simulate(
            plan_mesh(1024, replicate=4),
            ranks=[700],
            model=lambda: torch.nn.Linear(3, 3),
            parallelize=lambda model, mesh: fully_shard(model, mesh=mesh[REPLICATE]),
        )


@pytest.mark.parametrize(
    ("size", "arguments", "message"),
    [
        (16_385, {}, "past the limit of 16384"),
        (8, {"ranks": [8]}, "Rank 8 is not in this mesh"),
        (8, {"ranks": []}, "nothing to simulate"),
        (8, {"model": torch.nn.Identity}, "both model and parallelize"),
    ],
)
def test_it_refuses(size, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        harness.simulate(plan_mesh(size), **arguments)
