"""Each subject builds the mesh that it is asked for, and each axis joins the right ranks."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import harness
from harness import plan_mesh
from harness.composer.check.mesh import check_mesh, observe
from harness.composer.config.reader import read_config
from harness.composer.subjects.protocol import Settings
from harness.mesh.plan import REPLICATE, SHARD, TENSOR
from harness.training.checks.drive import launch

EXAMPLE = Path(__file__).parents[2] / "examples" / "hsdp-2x4.yaml"
IGNORED = pytest.mark.known_fault("ignored layout")


def layout(name, plan, grid, marks=()):
    return pytest.param(plan, grid, id=name, marks=marks)


# Each grid is written out, so that these tests do not take the plan's word for it.
LAYOUTS = [
    layout("flat-1", plan_mesh(1), [0]),
    layout("flat-2", plan_mesh(2), [0, 1]),
    layout("flat-3", plan_mesh(3), [0, 1, 2]),
    layout("flat-7", plan_mesh(7), [0, 1, 2, 3, 4, 5, 6]),
    layout("hsdp-2x2", plan_mesh(4, 2), [[0, 1], [2, 3]], IGNORED),
    layout("hsdp-2x3", plan_mesh(6, 2), [[0, 1, 2], [3, 4, 5]], IGNORED),
    layout("hsdp-3x2", plan_mesh(6, -1, 2), [[0, 1], [2, 3], [4, 5]], IGNORED),
    layout("hsdp-4x2", plan_mesh(8, 4), [[0, 1], [2, 3], [4, 5], [6, 7]], IGNORED),
    layout("hsdp-1x5", plan_mesh(5, 1), [[0, 1, 2, 3, 4]], IGNORED),
    layout("hsdp-3x1", plan_mesh(3, 3), [[0], [1], [2]], IGNORED),
    layout("strided-2x3", plan_mesh(6, grid=[[0, 2, 4], [1, 3, 5]]), [[0, 2, 4], [1, 3, 5]], IGNORED),
    layout("rank-0-last-2x2", plan_mesh(4, grid=[[2, 3], [0, 1]]), [[2, 3], [0, 1]], IGNORED),
    layout("tp-3x2", plan_mesh(6, tensor=2), [[0, 1], [2, 3], [4, 5]]),
    layout("tp-1x2", plan_mesh(2, tensor=2), [[0, 1]]),
    layout(
        "strided-tp-2x2",
        plan_mesh(4, tensor=2, grid=[[0, 2], [1, 3]]),
        [[0, 2], [1, 3]],
        pytest.mark.known_fault("ignored order"),
    ),
    layout("hsdp-tp-2x2x2", plan_mesh(8, 2, 2, 2), [[[0, 1], [2, 3]], [[4, 5], [6, 7]]], IGNORED),
    layout("hsdp-tp-2x1x3", plan_mesh(6, 2, 1, 3), [[[0, 1, 2]], [[3, 4, 5]]], IGNORED),
]


@pytest.mark.parametrize(("plan", "grid"), LAYOUTS)
def test_shape_names_coordinates_groups_and_fsdp_part(subject, plan, grid):
    assert plan.ranks == grid
    check_mesh(subject, plan)


@pytest.mark.subjects("reference", "composer-patched")
@pytest.mark.parametrize(  # an oracle that shares nothing with check_mesh, on each kind of layout
    ("plan", "grid"), [each for each in LAYOUTS if each.id.endswith(("2x3", "2x1x3", "strided-tp-2x2"))]
)
def test_a_sum_along_each_axis_takes_in_just_that_line_of_the_grid(subject, plan, grid):
    def sums():
        mesh = subject.meshes(plan).whole
        bits = [torch.tensor(1 << dist.get_rank(), device=harness.device()) for _ in range(mesh.ndim)]
        for axis, bit in enumerate(bits):
            dist.all_reduce(bit, group=mesh.get_group(axis))
        return [int(bit) for bit in bits]

    grid = torch.tensor(grid)
    lines = torch.stack(
        [(1 << grid).sum(axis, keepdim=True).expand_as(grid) for axis in range(grid.ndim)], -1
    )
    assert launch(subject, plan, sums) == [lines[grid == rank][0].tolist() for rank in range(grid.numel())]


@IGNORED
@pytest.mark.costly
def test_sixteen_ranks_on_three_axes(subject):
    check_mesh(subject, plan_mesh(16, replicate=2, shard=4, tensor=2))


@pytest.mark.known_fault("inferred tensor degree")
def test_the_tensor_degree_can_take_the_ranks_that_are_left(subject):
    settings = Settings({"data_parallel_shard_degree": 2}, {"tensor_parallel_degree": -1}, as_written=True)
    check_mesh(replace(subject, settings=settings), plan_mesh(6, shard=2, tensor=3))


@pytest.mark.subjects("composer", "composer-patched")
def test_fsdp1_builds_its_mesh_from_the_degrees(subject):
    check_mesh(replace(subject, settings=Settings(fsdp_version=1)), plan_mesh(6, replicate=2))


@IGNORED
def test_the_reported_config_is_two_replicas_of_four_shards(subject):
    config = read_config(EXAMPLE)
    assert (config.plan.names, config.plan.shape) == ((REPLICATE, SHARD), (2, 4))
    check_mesh(replace(subject, settings=Settings(config.fsdp, as_written=True)), config.plan)


@pytest.mark.subjects("composer")
def test_stock_composer_makes_the_reported_config_a_flat_eight(subject):
    config = read_config(EXAMPLE)
    for whole, fsdp in observe(
        replace(subject, settings=Settings(config.fsdp, as_written=True)), config.plan
    ):
        assert whole.shape == (8,)
        assert whole.groups == fsdp.groups == {SHARD: [0, 1, 2, 3, 4, 5, 6, 7]}


class Builds:
    """A subject that builds something other than it was asked for."""

    preload = ()

    def __init__(self, plan, fsdp_axes):
        self.plan, self.fsdp_axes = plan, fsdp_axes

    def meshes(self, _):
        mesh = harness.build_mesh(self.plan)
        return mesh, mesh[self.fsdp_axes]


@pytest.mark.parametrize(
    ("asked", "built", "fsdp_axes", "message"),
    [
        (plan_mesh(4, 2), plan_mesh(4), SHARD, "but got a flat mesh, data_parallel_shard 4"),
        (plan_mesh(4, 2), plan_mesh(4, grid=[[0, 2], [1, 3]]), (REPLICATE, SHARD), r"but got \[\[0, 2\]"),
        (plan_mesh(4, 2), plan_mesh(4, 2), SHARD, r"FSDP is given \('data_parallel_shard',\) \[0, 1\]"),
        (plan_mesh(4, tensor=2), plan_mesh(4, tensor=2), TENSOR, r"FSDP is given \('tensor_parallel',\)"),
    ],
    ids=["flat", "transposed", "no-replicas-for-fsdp", "wrong-axis-for-fsdp"],
)
def test_the_check_catches_a_wrong_mesh(asked, built, fsdp_axes, message):
    with pytest.raises(AssertionError, match=message):
        check_mesh(Builds(built, fsdp_axes), asked)
