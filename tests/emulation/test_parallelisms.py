"""torch's ways to train in parallel match one process on emulated GPUs, with no race and no hazard."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss, scaled_dot_product_attention
from torch.testing import assert_close

import harness

pytestmark = [
    pytest.mark.world_size(2, backend="emulated"),
    pytest.mark.filterwarnings("error:StreamRace:harness.GpuWarning"),
]
BF16 = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).cuda()


def world():
    return harness.build_mesh(harness.plan_mesh(dist.get_world_size()))


def ddp(hook=None):
    model = nn.parallel.DistributedDataParallel(layers(), gradient_as_bucket_view=True)
    if hook:
        model.register_comm_hook(None, hook)
    return model


def fsdp1(**options):
    policy = ModuleWrapPolicy([nn.Linear])
    return fsdp.FullyShardedDataParallel(
        layers(), auto_wrap_policy=policy, device_id=dist.get_rank(), **options
    )


def fsdp2(**options):
    model, mesh = layers(), world()
    for part in model[0], model[2], model:
        fsdp.fully_shard(part, mesh=mesh, **options)
    return model


def tensor_parallel():
    return parallelize_module(layers(), world(), {"0": ColwiseParallel(), "2": RowwiseParallel()})


WAYS = {
    "ddp": ddp,
    "ddp hook": lambda: ddp(default_hooks.allreduce_hook),
    "ddp low hook": lambda: ddp(default_hooks.fp16_compress_hook),
    "fsdp1 prefetch": lambda: fsdp1(forward_prefetch=True),
    "fsdp1 offload": lambda: fsdp1(cpu_offload=fsdp.CPUOffload(offload_params=True)),
    "fsdp1 low": lambda: fsdp1(mixed_precision=fsdp.MixedPrecision(**BF16)),
    "fsdp2": fsdp2,
    "fsdp2 offload": lambda: fsdp2(offload_policy=fsdp.CPUOffloadPolicy()),
    "fsdp2 low": lambda: fsdp2(mp_policy=fsdp.MixedPrecisionPolicy(**BF16)),
    "tp": tensor_parallel,
}


def trained(model, split, microbatches=2):
    optimizer, draws = torch.optim.SGD(model.parameters(), lr=0.3), torch.Generator().manual_seed(1)
    for _ in range(3):
        for index, rows in enumerate(torch.randn(2, 4, 8, generator=draws).cuda()[:microbatches]):
            holds = index < microbatches - 1 and hasattr(model, "no_sync")
            with model.no_sync() if holds else contextlib.nullcontext():
                model(rows.chunk(2)[dist.get_rank()] if split else rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(torch.ones(1, 8, device="cuda")).float().cpu()


@pytest.mark.parametrize("way", WAYS)
def test_it_trains_like_one_process(way):
    microbatches = 1 if way == "fsdp1 offload" else 2  # which cannot accumulate
    found = trained(WAYS[way](), way != "tp", microbatches)
    tolerance = 0.01 if "low" in way else 1e-6
    assert_close(found, trained(layers(), False, microbatches), atol=tolerance, rtol=0)


def test_a_pipeline_gives_one_processs_gradients():
    rank, whole, staged = dist.get_rank(), layers(), layers()
    rows, part = torch.randn(8, 8, device="cuda"), slice(2, 3) if dist.get_rank() else slice(2)
    schedule = Schedule1F1B(PipelineStage(staged[part], rank, 2, harness.device()), 4, mse_loss)
    schedule.step(target=rows) if rank else schedule.step(rows)
    mse_loss(whole(rows), rows).backward()
    assert_close(staged[part][0].weight.grad, whole[part][0].weight.grad)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_distributed_checkpoint_restores_the_model(shared_tmp_path, in_background):
    saved, loaded = fsdp2(), fsdp2()
    expected, optimizers = (
        trained(saved, True),
        [torch.optim.Adam(each.parameters()) for each in (saved, loaded)],
    )
    saved.reshard()
    state = dict(enumerate(get_state_dict(saved, optimizers[0])))
    if in_background:
        dcp.async_save(
            state, checkpoint_id=shared_tmp_path, process_group=dist.new_group(backend="gloo")
        ).result()
    else:
        dcp.save(state, checkpoint_id=shared_tmp_path)
    dcp.load(state := dict(enumerate(get_state_dict(loaded, optimizers[1]))), checkpoint_id=shared_tmp_path)
    set_state_dict(loaded, optimizers[1], model_state_dict=state[0], optim_state_dict=state[1])
    assert_close(loaded(torch.ones(1, 8, device="cuda")).cpu(), expected)


def test_attention_runs_on_dtensors():
    torch.manual_seed(0)
    whole = torch.randn(1, 2, 4, 8, device="cuda", requires_grad=True)
    split = distribute_tensor(whole.detach(), world(), [Shard(1)]).requires_grad_()
    for each in whole, split:
        scaled_dot_product_attention(each, each, each, is_causal=True).sum().backward()
    assert_close(split.grad.full_tensor(), whole.grad)


def test_synchronised_batch_norm_sees_every_ranks_rows():
    torch.manual_seed(0)
    rows, plain, joint = (
        torch.randn(2, 4, 3, device="cuda"),
        nn.BatchNorm1d(3).cuda(),
        nn.SyncBatchNorm(3).cuda(),
    )
    rows.requires_grad_()
    (expected,) = torch.autograd.grad(plain(rows.flatten(0, 1)).pow(3).sum(), rows)
    (found,) = torch.autograd.grad(joint(rows[dist.get_rank()]).pow(3).sum(), rows)
    assert_close(found[dist.get_rank()], expected[dist.get_rank()], atol=1e-4, rtol=1e-4)
    assert_close(joint.running_var, plain.running_var)


def test_kernels_that_the_host_ran_past_give_the_same_numbers():
    from harness.emulation.runtime import native

    native.set_patience(0)  # so each kernel behind a collective is queued, as it is when a peer is late
    assert_close(trained(fsdp2(), True), trained(layers(), False), atol=1e-6, rtol=0)
