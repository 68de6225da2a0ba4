"""What only real GPUs can show. Without them these skip."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness
from harness.backends import gpus
from tests.support.programs import assert_names_its_lines, ones, total

STARTS = 20
STARTUPS = {
    "with the sync fix": {"warm_up": True, "device_id": False},
    "without it": {"warm_up": False, "device_id": False},
    "with device_id instead": {"warm_up": False, "device_id": True},
}


def start_hsdp(warm_up):
    mesh = harness.build_mesh(harness.plan_mesh(dist.get_world_size(), replicate=2), warm_up=warm_up)
    model = nn.Sequential(*(nn.Linear(256, 256, device=harness.device()) for _ in range(4)))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    model(ones(8, 256)).sum().backward()


def count_hangs(ranks, program, starts, **settings):
    hung = dict.fromkeys(STARTUPS, 0)
    for name, startup in STARTUPS.items():
        for _ in range(starts):
            try:
                ranks.run(program, startup["warm_up"], device_id=startup["device_id"], timeout=45, **settings)
            except (harness.Deadlock, harness.RunTimeout):
                hung[name] += 1
    return hung


def tally(hung, starts):
    counts = ", ".join(f"{hung[name]} of {starts} hung {name}" for name in STARTUPS)
    if hung["without it"]:
        return f"{counts}. The hang was reproduced."
    return f"{counts}. Nothing hung without the fix, so this run does NOT reproduce the hang."


@pytest.mark.nccl_only
@pytest.mark.timeout(3 * STARTS * 60)
def test_hsdp_starts_many_times(ranks, record_property, capsys):
    hung = count_hangs(ranks, start_hsdp, STARTS, world_size=max(4, len(gpus.find().usable) // 2 * 2))
    record_property("hsdp_starts", tally(hung, STARTS))
    with capsys.disabled():
        print(f"\nHSDP starts on NCCL: {tally(hung, STARTS)}")
    assert hung["with the sync fix"] == 0


def test_the_stress_test_claims_a_reproduction_only_if_one_hung(ranks):
    def racy(warm_up):
        mesh = harness.build_mesh(harness.plan_mesh(4, replicate=2), warm_up=warm_up)
        groups = mesh.get_all_groups()[:: -1 if dist.get_rank() in (0, 3) else 1]
        for work in [total(group, async_op=True) for group in groups]:
            work.wait()

    modelled = {"world_size": 4, "backend": "gloo", "lazy_groups": True}
    assert "does NOT reproduce" in tally(count_hangs(ranks, start_hsdp, 1, **modelled), 1)
    assert tally(count_hangs(ranks, racy, 1, **modelled), 1) == (
        "0 of 1 hung with the sync fix, 1 of 1 hung without it, 0 of 1 hung with device_id instead. "
        "The hang was reproduced."
    )


@pytest.mark.nccl_only
def test_each_rank_has_its_own_gpu_and_cpu_tensors_still_work(ranks):
    def program():
        on_cpu, on_gpu = torch.ones(1), ones()
        dist.all_reduce(on_cpu)
        dist.all_reduce(on_gpu)
        return on_cpu.item(), on_gpu.item(), on_gpu.device.type

    assert ranks.run(program, world_size=2) == [(2, 2, "cuda")] * 2


@pytest.mark.nccl_only
def test_a_hang_at_a_later_synchronize_names_the_call_too(ranks):
    def program():
        total()
        if dist.get_rank():
            total()  # <-
            torch.cuda.synchronize()  # <-

    with pytest.raises(harness.Deadlock, match="Flight Recorder") as caught:
        ranks.run(program, world_size=2, timeout=60)
    assert_names_its_lines(caught.value, program)


@pytest.mark.nccl_only
def test_a_rank_is_not_done_until_its_device_work_is(ranks):
    def program():
        total()
        if dist.get_rank():
            total()  # <-

    with pytest.raises(harness.Deadlock) as caught:
        ranks.run(program, world_size=2, timeout=60)
    assert_names_its_lines(caught.value, program)


@pytest.mark.nccl_only
def test_a_killed_run_gives_its_memory_back(ranks):
    def hog():
        free = torch.cuda.mem_get_info()[0]
        held = torch.empty(int(0.7 * free), dtype=torch.uint8, device=harness.device())
        time.sleep(600 if held.numel() else 0)

    before = ranks.run(lambda: torch.cuda.mem_get_info()[0], world_size=1)[0]
    with pytest.raises(harness.RunTimeout):
        ranks.run(hog, world_size=1, timeout=15)
    assert ranks.run(lambda: torch.cuda.mem_get_info()[0], world_size=1)[0] > 0.9 * before
