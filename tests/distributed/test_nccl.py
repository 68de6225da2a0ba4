"""The harness on NCCL, real or emulated. On gloo these skip."""

import os
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness
from harness.hangs.rank import device_waits
from harness.runtime.backends import gpus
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
@pytest.mark.real_gpu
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
        "0 of 1 hung with the sync fix, 1 of 1 hung without it, 1 of 1 hung with device_id instead. "
        "The hang was reproduced."
    )


@pytest.mark.nccl_only
def test_our_world_is_plain_nccl_and_refuses_cpu_tensors(ranks):
    assert ranks.run(dist.get_backend) == ["nccl"] * 2
    with pytest.raises(RuntimeError, match="device type cpu"):
        ranks.run(lambda: dist.all_reduce(torch.ones(1)))


HOST_WAITS = {
    "synchronize": lambda tensor: torch.cuda.synchronize(),
    "item": lambda tensor: tensor.item(),
    "print": lambda tensor: print(tensor),
    "if": lambda tensor: bool(tensor * 2 > 0),
    "copy": lambda tensor: tensor.cpu(),
    "event": lambda tensor: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.nccl_only
@pytest.mark.parametrize("wait", HOST_WAITS)
def test_a_hang_names_the_call_and_the_line_where_the_host_spins(ranks, wait):
    def program():
        total()
        if dist.get_rank():
            dist.all_reduce(tensor := ones())  # <-
            HOST_WAITS[wait](tensor)  # <-

    with pytest.raises(harness.Deadlock, match="Flight Recorder") as caught:
        ranks.run(program, world_size=2, timeout=60)
    assert_names_its_lines(caught.value, program)


@pytest.mark.nccl_only
def test_a_hang_in_a_batch_of_sends_and_receives_is_seen(ranks):
    def program():
        total()
        if dist.get_rank():
            for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, ones(), 0)]):  # <-
                work.wait()
            torch.cuda.synchronize()  # <-

    with pytest.raises(harness.Deadlock, match="recv") as caught:
        ranks.run(program, world_size=2, timeout=60)
    assert_names_its_lines(caught.value, program)


@pytest.mark.nccl_only
def test_a_hang_in_backward_names_the_call_of_backward(ranks):
    def program():
        model = torch.nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda())
        loss = model(ones(2)).sum()
        if dist.get_rank():
            loss.backward()  # <-
        torch.cuda.synchronize()

    with pytest.raises(harness.Deadlock) as caught:
        ranks.run(program, world_size=2, timeout=60)
    assert_names_its_lines(caught.value, program)


@pytest.mark.nccl_only
def test_a_hang_in_one_part_of_a_split_blames_only_its_members(ranks):
    def program():
        total(half := dist.split_group(split_ranks=[[0, 1], [2, 3]]))
        if dist.get_rank() != 3:
            total(half)  # <-

    with pytest.raises(harness.Deadlock, match="for rank 3") as caught:
        ranks.run(program, world_size=4, device_id=True, timeout=60)
    assert_names_its_lines(caught.value, program)


@pytest.mark.nccl_only
def test_the_watch_keeps_no_tensor_alive(ranks):
    def program():
        for _ in range(30):
            dist.all_reduce(ones(2**18), async_op=True).wait()
            dist.all_reduce(ones(2**18))
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()

    assert max(ranks.run(program, world_size=2)) < 8 * 2**20


@pytest.mark.nccl_only
@pytest.mark.world_size(1)
def test_the_watch_touches_no_event_while_a_graph_is_captured(monkeypatch):
    total()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.cuda.Event, "record", touched := Mock())
    monkeypatch.setattr(device_waits, "_captures", 1)
    total()
    assert not device_waits.is_done(SimpleNamespace(query=touched)) and not touched.called


@pytest.mark.nccl_only
@pytest.mark.real_gpu
@pytest.mark.world_size(2)
def test_a_collective_can_be_captured_in_a_graph():
    dist.all_reduce(tensor := ones())
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor)
    graph.replay()
    assert tensor.item() == 4


@pytest.mark.world_size(1, backend="gloo")
def test_a_rank_on_gloo_sees_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and not torch.cuda.is_available()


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
@pytest.mark.real_gpu
@pytest.mark.one_gpu
def test_a_killed_run_gives_its_memory_back(ranks):
    def hog():
        free = torch.cuda.mem_get_info()[0]
        held = torch.empty(int(0.7 * free), dtype=torch.uint8, device=harness.device())
        time.sleep(600 if held.numel() else 0)

    before = ranks.run(lambda: torch.cuda.mem_get_info()[0], world_size=1)[0]
    with pytest.raises(harness.RunTimeout):
        ranks.run(hog, world_size=1, timeout=15)
    assert ranks.run(lambda: torch.cuda.mem_get_info()[0], world_size=1)[0] > 0.9 * before
