# ruff: noqa: E501  (pinned messages keep their own line lengths)
import math
import pickle
import re

import pytest
from expecttest import assert_expected_inline
from hypothesis import Phase, find, given, settings

from harness.mesh.degrees import plan_mesh
from harness.mesh.plan import REPLICATE, SHARD, TENSOR, PlanError
from harness.plan import strategies


def refusal(*args, **kwargs):
    with pytest.raises(PlanError) as caught:
        plan_mesh(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize(
    ("degrees", "axes"),
    [
        ({}, {SHARD: 24}),
        ({"replicate": 2}, {REPLICATE: 2, SHARD: 12}),
        ({"replicate": -1, "shard": 4}, {REPLICATE: 6, SHARD: 4}),
        ({"tensor": 3}, {SHARD: 8, TENSOR: 3}),
        ({"replicate": 2, "shard": 4, "tensor": -1}, {REPLICATE: 2, SHARD: 4, TENSOR: 3}),
        ({"replicate": 1, "tensor": 1}, {REPLICATE: 1, SHARD: 24, TENSOR: 1}),
    ],
)
def test_axes(degrees, axes):
    plan = plan_mesh(24, **degrees)
    assert (plan.names, plan.shape) == (tuple(axes), tuple(axes.values()))


def test_ranks_groups_and_coordinates():
    plan = plan_mesh(6, replicate=2)
    assert plan.ranks == [[0, 1, 2], [3, 4, 5]]
    assert plan.groups(REPLICATE) == [[0, 3], [1, 4], [2, 5]]
    assert plan.groups(SHARD) == [[0, 1, 2], [3, 4, 5]]
    assert plan.coordinate(5) == (1, 2)
    assert (plan.degree(SHARD), plan.degree(TENSOR)) == (3, None)
    with pytest.raises(PlanError, match="no axis 'tensor_parallel'"):
        plan.groups(TENSOR)
    with pytest.raises(PlanError, match="ranks 0 to 5"):
        plan.coordinate(6)


@given(strategies.valid_degrees())
def test_valid_degrees_are_kept_and_fill_the_world(arguments):
    plan = plan_mesh(**arguments)
    assert math.prod(plan.shape) == arguments["world_size"]
    assert min(plan.shape) >= 1
    for name, axis in (("replicate", REPLICATE), ("shard", SHARD), ("tensor", TENSOR)):
        assert arguments[name] in (-1, plan.degree(axis))
    assert {plan, pickle.loads(pickle.dumps(plan))} == {plan}


@given(strategies.invalid_degrees())
def test_invalid_degrees_are_refused(arguments):
    assert "degree" in refusal(**arguments)


@given(strategies.invalid_degrees(max_world_size=512))
def test_whatever_is_said_to_fit_does(arguments):
    for fix in refusal(**arguments).splitlines()[2:]:
        name = re.search("world|replicate|shard|tensor|$", fix)[0].replace("world", "world_size")
        for number in map(int, re.findall(r"\b\d+\b(?! more)", fix) if name else ()):
            if number <= 2**20:
                changed = arguments | {name: number}
                assert plan_mesh(**changed).world_size == changed["world_size"]


@given(strategies.plans(max_world_size=64) | strategies.grid_plans())
def test_a_group_varies_one_coordinate_and_the_groups_cover_the_world(plan):
    for index, axis in enumerate(plan.names):
        groups = plan.groups(axis)
        assert sorted(rank for group in groups for rank in group) == list(range(plan.world_size))
        for group in groups:
            first = plan.coordinate(group[0])
            expected = [(*first[:index], step, *first[index + 1 :]) for step in range(plan.shape[index])]
            assert [plan.coordinate(rank) for rank in group] == expected
    for rank in range(plan.world_size):
        cell = plan.ranks
        for index in plan.coordinate(rank):
            cell = cell[index]
        assert cell == rank


def test_the_strategies_reach_large_worlds_and_shuffled_grids():
    no_shrinking = settings(phases=[Phase.generate], max_examples=2000)
    assert find(strategies.plans(), lambda plan: plan.world_size == 2**20, settings=no_shrinking)
    assert find(
        strategies.grid_plans(8),
        lambda plan: plan.order is not None and TENSOR in plan.names,
        settings=no_shrinking,
    )


def test_messages():
    messages = [
        refusal(8, replicate=3),
        refusal(4, replicate=4, tensor=2),
        refusal(16, replicate=2, shard=4),
        refusal(7, replicate=2, shard=4),
        refusal(8, replicate=-1),
        refusal(8, replicate=0),
        refusal(8, tensor=True),
        refusal(8, shard=2.0),
        refusal(8, shard=None),
        refusal(0),
        refusal(10**5000),
    ]
    assert_expected_inline(
        "\n\n".join(messages),
        """\
data_parallel_shard_degree cannot be inferred: the world size 8 is not a multiple of replicate 3 (8 = 2 x 3 + 2).
What would fit:
  a world size of 6 or 9
  data_parallel_replicate_degree 1, 2, 4 or 8

data_parallel_shard_degree cannot be inferred: the world size 4 is not a multiple of replicate 4 x tensor 2 = 8 (4 = 0 x 8 + 4).
What would fit:
  a world size of 8
  data_parallel_replicate_degree 1 or 2
  tensor_parallel_degree 1

The degrees need a world size of 8 (replicate 2 x shard 4 = 8), but it is 16.
What would fit:
  a world size of 8
  data_parallel_replicate_degree 4
  data_parallel_shard_degree 8

The degrees need a world size of 8 (replicate 2 x shard 4 = 8), but it is 7.
What would fit:
  a world size of 8
  degrees that multiply to 7, chosen from 1 or 7

Only one degree can be -1, but data_parallel_replicate_degree and data_parallel_shard_degree are. Give the others a size that divides the world size 8: 1, 2, 4 or 8.

data_parallel_replicate_degree is 0, but must be from 1 to 1048576, or -1 to take the ranks that are left.

tensor_parallel_degree must be an integer, not True (bool).

data_parallel_shard_degree must be an integer, not 2.0 (float).

data_parallel_shard_degree must be an integer, not None (NoneType).

The world size is 0, but must be from 1 to 1048576.

The world size is a huge number, but must be from 1 to 1048576.""",
    )
