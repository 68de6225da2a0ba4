"""`warm_up` leaves no group cold, and `expect_warm_groups` can tell."""

import random
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import harness
from tests.support.programs import assert_names_its_lines, cold_mesh, ones, total


def hsdp_step(**options):
    mesh = harness.build_mesh(harness.plan_mesh(4, replicate=2), **options)
    model = fully_shard(nn.Linear(4, 4, device=harness.device()), mesh=mesh)
    with harness.expect_warm_groups():
        loss = model(ones(4)).sum()  # <-
        loss.backward()  # <-
    return "warm"


@pytest.mark.parametrize("settings", [{}, {"lazy_groups": True}, {"watch": False}], ids=str)
def test_an_hsdp_step_first_uses_its_replicate_group_in_backward(ranks, settings):
    with pytest.raises(harness.ColdGroup) as caught:
        ranks.run(lambda: hsdp_step(warm_up=False), world_size=4, **settings)
    shard, replicate = str(caught.value).split("data_parallel_replicate")
    assert "data_parallel_shard" in shard and "by all_gather" in shard
    assert "by all_reduce" in replicate
    assert_names_its_lines(caught.value, hsdp_step)
    assert "loss.backward()" in replicate


@pytest.mark.parametrize("lazy_groups", [False, True])
def test_after_the_sync_fix_an_hsdp_step_meets_no_cold_group(ranks, lazy_groups):
    assert ranks.run(hsdp_step, world_size=4, lazy_groups=lazy_groups) == ["warm"] * 4


@pytest.mark.parametrize("shape", [(1,), (4,), (1, 4), (2, 1, 2), (2, 1, 2, 2)], ids=str)
def test_it_warms_any_axes_twice_over_and_draws_no_random_numbers(ranks, shape):
    def program():
        mesh = cold_mesh(**{f"axis{index}": size for index, size in enumerate(shape)})
        before = torch.get_rng_state(), random.getstate()
        harness.warm_up(mesh)
        with harness.expect_warm_groups():
            harness.warm_up(mesh)
            for group in [*mesh.get_all_groups(), None]:
                total(group)
        return torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()

    assert all(ranks.run(program, world_size=torch.Size(shape).numel(), lazy_groups=True))


@pytest.mark.world_size(4, lazy_groups=True)
def test_a_slice_is_warmed_by_its_own_ranks_alone():
    mesh = cold_mesh(replicate=2, shard=2)
    if dist.get_rank() < 2:
        harness.warm_up(mesh["shard"])
        with harness.expect_warm_groups():
            total(mesh.get_group("shard"))
    with pytest.raises(harness.ColdGroup, match="replicate"), harness.expect_warm_groups():
        total(mesh.get_group("replicate"))


@pytest.mark.world_size(3, lazy_groups=True)
def test_outsiders_may_call_it_too():
    mesh = DeviceMesh(harness.device().type, [0, 2])
    harness.warm_up(mesh)
    with harness.expect_warm_groups():
        if dist.get_rank() != 1:
            total(mesh.get_group())


@pytest.mark.world_size(2, backend="gloo")
def test_a_first_use_on_another_thread_counts():
    with pytest.raises(harness.ColdGroup, match="world"), harness.expect_warm_groups():
        thread = threading.Thread(target=total)
        thread.start()
        thread.join()


@pytest.mark.world_size(2, watch=False)
def test_groups_used_before_anything_watched_count_as_warm():
    used, unused = dist.new_group(), dist.new_group()
    total(used)
    with pytest.raises(harness.ColdGroup, match="1 group was"), harness.expect_warm_groups():
        total(used)
        total(unused)


@pytest.mark.world_size(2)
def test_a_plan_for_another_world_is_refused():
    with pytest.raises(harness.PlanError, match=r"for 8 ranks \(2 x 4\), but the world has 2"):
        harness.build_mesh(harness.plan_mesh(8, replicate=2))


def test_it_needs_neither_pytest_nor_the_launcher():
    program = """
import sys, torch.distributed as dist, harness
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
harness.warm_up(harness.build_mesh(harness.plan_mesh(1)))
unwanted = "pytest", "harness.runtime", "harness.hangs", "harness.intercept"
print([name for name in sys.modules if name.startswith(unwanted)])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1] == "[]"


def test_an_hsdp_step_has_the_first_use_hazard_until_the_sync_fix(ranks, recwarn):
    def program(warm_up):
        mesh = harness.build_mesh(harness.plan_mesh(4, replicate=2), warm_up=warm_up)
        fully_shard(nn.Linear(4, 4).cuda(), mesh=mesh)(ones(4)).sum().backward()  # <-

    ranks.run(program, True, world_size=4, backend="emulated")
    assert not recwarn
    ranks.run(program, False, world_size=4, backend="emulated")
    hazard = recwarn.pop(harness.GpuWarning).message
    assert "all_reduce on data_parallel_replicate" in str(hazard) and "reduce_scatter on" in str(hazard)
    assert_names_its_lines(hazard, program)
