"""A config that is too large is scaled down without losing what makes it go wrong."""

import pytest
from hypothesis import given

from harness import plan_mesh
from harness.composer.check.report import Report, Stage
from harness.composer.check.scaling import fit, shrink
from harness.composer.config.layout import Layout
from harness.composer.config.reader import read_config
from harness.mesh.plan import REPLICATE, SHARD, TENSOR
from harness.plan import strategies


@given(strategies.plans() | strategies.grid_plans())
def test_a_small_plan_keeps_the_axes_and_makes_their_sizes_unequal(plan):
    small = shrink(plan, comfortable=8, most=128)
    assert small.names == plan.names
    assert small.world_size <= min(plan.world_size, 24)
    assert [size == 1 for size in small.shape] == [size == 1 for size in plan.shape]
    if small != plan:
        sizes = [size for size in small.shape if size > 1]
        assert len(set(sizes)) == len(sizes)
        degrees = map(small.degree, (REPLICATE, SHARD, TENSOR))
        assert plan_mesh(small.world_size, *degrees, grid=small.ranks) == small


def test_a_small_machine_gives_up_unequal_sizes_before_it_gives_up_an_axis():
    assert shrink(plan_mesh(512, 8, 8, 8), comfortable=8, most=8).shape == (2, 2, 2)


@pytest.mark.parametrize(
    ("fsdp", "tp", "scaled"),
    [
        ("{}", "null", {}),
        ("{data_parallel_replicate_degree: 4}", "null", {"data_parallel_replicate_degree": 2}),
        (
            "{data_parallel_shard_degree: -1}",
            "{tensor_parallel_degree: 2}",
            {"data_parallel_shard_degree": -1},
        ),
        ("{device_mesh: [8, 4]}", "null", {"device_mesh": [3, 2]}),
        ("{device_mesh: [2, -1]}", "{tensor_parallel_degree: 4, strategy: ffn}", {"device_mesh": [2, 3]}),
        (
            f"{{device_mesh: {[list(range(0, 32, 2)), list(range(1, 32, 2))]}}}",
            "null",
            {"device_mesh": [[0, 2, 4], [1, 3, 5]]},
        ),
        ("{reshard_after_forward: 8, process_group: node}", "null", {"reshard_after_forward": True}),
    ],
)
def test_the_blocks_are_scaled_in_the_form_that_they_were_written_in(tmp_path, fsdp, tp, scaled):
    (path := tmp_path / "train.yaml").write_text(f"parallelism_config: {{fsdp: {fsdp}, tp: {tp}}}")
    trial = fit(read_config(path, 32), comfortable=8, most=128)
    assert trial.settings.fsdp == scaled
    assert Layout.of(trial.settings.fsdp, trial.settings.tp).plan(trial.plan.world_size) == trial.plan
    assert any("scaled from 32 ranks" in note for note in trial.notes)
    assert ("process_group" in fsdp) == ("Not tried: process_group." in trial.notes)


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [(["passed"], 0), (["passed", "not tried"], 3), (["failed", "not tried"], 1)],
)
def test_only_a_full_pass_exits_0(verdicts, status):
    stages = tuple(Stage("mesh", verdict, "") for verdict in verdicts)
    assert Report("reference", plan_mesh(1), stages, ()).exit_status == status


def test_an_error_cannot_drive_the_terminal():
    report = Report("reference", plan_mesh(1), (Stage("mesh", "failed", "[red]\x1b[2J"),), ())
    assert r"[red]\x1b[2J" in str(report)
