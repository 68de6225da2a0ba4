"""What popular stacks use beside torch's operators: Triton, DataParallel, the profiler and NVML."""

import os
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import harness
from tests.support.programs import assert_names_its_lines, ones

pytestmark = pytest.mark.filterwarnings("ignore:A note")


def double_in_triton(waits):
    global tl, libdevice  # where the interpreter looks for them
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    @triton.jit
    def double(source, target, size, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        two = tl.max(libdevice.exp2(tl.arange(0, 2).to(tl.float32)))  # from Triton's and CUDA's libraries
        tl.store(target + places, two * tl.load(source + places, places < size), places < size)

    source, target, side = ones(6, dtype=torch.bfloat16), ones(6), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        double[(2,)](source, target, 5, 4)  # <-
    source.sum()
    if waits:
        side.synchronize()
    return target.tolist()  # <-


def test_a_triton_kernel_computes_and_its_accesses_are_seen(ranks):
    pytest.importorskip("triton")
    assert ranks.run(double_in_triton, True, backend="emulated", world_size=1) == [[2] * 5 + [1]]
    with pytest.raises(harness.StreamRace, match="Triton kernel double") as caught:
        ranks.run(double_in_triton, False, backend="emulated", world_size=1)
    assert_names_its_lines(caught.value, double_in_triton)


@pytest.mark.world_size(1, backend="emulated")
def test_flex_attention_can_be_captured():
    attend, heads = torch.compile(flex_attention), torch.randn(3, 1, 1, 128, 16, device="cuda")
    attend(*heads)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = attend(*heads)
    heads.normal_()
    graph.replay()
    assert_close(result, nn.functional.scaled_dot_product_attention(*heads))


@pytest.mark.filterwarnings("ignore:Wrong GPU")
@pytest.mark.world_size(2, backend="emulated")
def test_data_parallel_gives_one_gpus_gradient():
    model, samples = nn.Linear(3, 2).to("cuda:0"), torch.randn(4, 3)
    expected = torch.autograd.grad(model(samples.to("cuda:0")).square().sum(), model.weight)[0]
    nn.DataParallel(model, [0, 1])(samples).square().sum().backward()
    assert_close(model.weight.grad, expected)


@pytest.mark.world_size(1, backend="emulated")
def test_nccls_nan_check_fails_a_call_that_gives_one(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_NAN_CHECK", "1")
    group = dist.new_group()
    dist.all_reduce(values := ones(2), group=group)
    assert values.sum() == 2
    with pytest.raises(dist.DistBackendError, match="found a NaN"):
        dist.all_reduce(values * torch.nan, group=group)
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="found a NaN"):  # as on CUDA, the error stays
        torch.cuda.synchronize()
    import_module("harness.emulation.runtime").native.forget_error()


def test_the_nan_check_holds_up_no_call_and_names_its_line():
    def program():
        os.environ["TORCH_NCCL_NAN_CHECK"] = "1"
        group, values, side = dist.new_group(), ones(2), dist.new_group(backend="gloo")
        dist.all_reduce(values, group=group)
        torch.cuda.synchronize()
        if dist.get_rank():
            dist.barrier(side)
        dist.all_reduce(values.fill_(torch.inf if dist.get_rank() else -torch.inf), group=group)
        dist.all_reduce(values, group=group, async_op=True).wait()  # the sum is still under way on rank 0
        if not dist.get_rank():
            dist.barrier(side)
        torch.cuda.synchronize()

    with pytest.raises(dist.DistBackendError, match=r"found a NaN in its input, at .*test_libraries.py:\d+"):
        harness.run(program, world_size=2, backend="emulated")


@pytest.mark.world_size(1, backend="emulated")
def test_the_profiler_sees_the_operators():
    with torch.profiler.profile(
        activities=list(torch.profiler.ProfilerActivity.__members__.values())
    ) as seen:
        ones(2, 2) @ ones(2, 2)
    assert "aten::mm" in {event.key for event in seen.key_averages()}


@pytest.mark.world_size(1, backend="emulated", gpu_model="L4")
def test_nvml_tells_of_the_emulated_card():
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    card, _ = nvml.nvmlDeviceGetHandleByIndex(0), ones()
    before, _ = nvml.nvmlDeviceGetMemoryInfo(card).used, torch.empty(2**28, device="cuda")
    assert nvml.nvmlDeviceGetMemoryInfo(card).used - before == 2**30
    assert nvml.nvmlDeviceGetName(card) == "NVIDIA L4"
