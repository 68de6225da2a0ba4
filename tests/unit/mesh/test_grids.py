# ruff: noqa: E501  (pinned messages keep their own line lengths)
import itertools

import pytest
from expecttest import assert_expected_inline

from harness.mesh.degrees import plan_mesh
from harness.mesh.plan import REPLICATE, SHARD, TENSOR, PlanError


def accepted_two_by_twos(**degrees):
    for a, b, c, d in itertools.permutations(range(4)):
        try:
            yield plan_mesh(4, grid=[[a, b], [c, d]], **degrees).ranks
        except PlanError as error:
            assert "ascending" in str(error)


def test_replicas_may_be_in_any_order_but_shards_must_ascend():
    assert list(accepted_two_by_twos()) == [
        [[0, 1], [2, 3]],
        [[0, 2], [1, 3]],
        [[0, 3], [1, 2]],
        [[1, 2], [0, 3]],
        [[1, 3], [0, 2]],
        [[2, 3], [0, 1]],
    ]


def test_with_tp_both_axes_must_ascend():
    assert list(accepted_two_by_twos(tensor=2)) == [[[0, 1], [2, 3]], [[0, 2], [1, 3]]]


@pytest.mark.parametrize(
    ("grid", "degrees", "axes"),
    [
        ([0, 1, 2, 3, 4, 5], {}, {SHARD: 6}),
        (range(6), {"replicate": 1}, {REPLICATE: 1, SHARD: 6}),
        ([[0, 2, 4], [1, 3, 5]], {}, {REPLICATE: 2, SHARD: 3}),
        ([[0, 2, 4], [1, 3, 5]], {"replicate": -1, "shard": 3}, {REPLICATE: 2, SHARD: 3}),
        ([[0, 2, 4], [1, 3, 5]], {"tensor": 3}, {SHARD: 2, TENSOR: 3}),
        ([[0, 2, 4], [1, 3, 5]], {"tensor": 1}, {REPLICATE: 2, SHARD: 3, TENSOR: 1}),
        ([[[3, 4, 5]], [[0, 1, 2]]], {}, {REPLICATE: 2, SHARD: 1, TENSOR: 3}),
    ],
)
def test_axes(grid, degrees, axes):
    plan = plan_mesh(6, grid=grid, **degrees)
    assert (plan.names, plan.shape) == (tuple(axes), tuple(axes.values()))


def test_a_grid_in_order_is_the_plan_of_its_degrees():
    assert plan_mesh(6, grid=[[0, 1, 2], [3, 4, 5]]) == plan_mesh(6, replicate=2)
    assert plan_mesh(6, grid=[[3, 4, 5], [0, 1, 2]]) != plan_mesh(6, replicate=2)


def test_messages():
    messages = []
    for grid, degrees in [
        ("0123", {}),
        ([], {}),
        ([[], []], {}),
        ([[0, 1, 2], [3]], {}),
        ([[0, 1], 2, 3], {}),
        ([[[[0, 1, 2, 3]]]], {}),
        ([range(2**19)] * 3, {}),
        ([[0, True], [2, 3]], {}),
        ([[0, 1], [1, 7]], {}),
        ([[0, 1, 2], [3, 4, 5]], {}),
        ([[0, 1], [3, 2]], {}),
        ([[[1, 0], [3, 2]]], {}),
        ([[0, 1], [2, 3]], {"replicate": 4}),
        ([0, 1, 2, 3], {"tensor": 2}),
    ]:
        with pytest.raises(PlanError) as caught:
            plan_mesh(4, grid=grid, **degrees)
        messages.append(str(caught.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
The grid must be a list of ranks or of rows of ranks, not '0123'.
The grid is empty.
The grid has an empty row.
The grid is ragged: [0, 1, 2] has length 3, but [3] has length 1.
The grid is ragged: it has 2 beside the row [0, 1].
The grid has more than 3 levels. The most is replicate x shard x tensor.
The grid has more than 1048576 ranks, the largest world size.
The grid's ranks must be integers, not True (bool).
A grid of 4 must hold each rank from 0 to 3 once, but this one repeats 1; it misses 2 and 3; it has no place for 7.
The grid holds 2 x 3 = 6 ranks, but the world size is 4.
What would fit:
  a world size of 6
  a grid of the ranks 0 to 3
The grid's shard group [3, 2] is not in ascending order. Torch sorts each group's ranks, so it would mix up the pieces of a tensor, and gradients or checkpoints would be wrong with no error. Write it as [2, 3].
The grid's tensor group [1, 0] is not in ascending order. Torch sorts each group's ranks, so it would mix up the pieces of a tensor, and gradients or checkpoints would be wrong with no error. Write it as [0, 1].
data_parallel_replicate_degree is 4, which contradicts the grid (replicate 2 x shard 2). Set it to 2, or leave it out.
tensor_parallel_degree is 2, which contradicts the grid (shard 4). Give the grid a level for it, or leave it out.""",
    )
