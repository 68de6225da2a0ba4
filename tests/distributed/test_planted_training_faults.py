"""The public training check catches each planted fault, and says where to look."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import (
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import harness
from harness import plan_mesh
from harness.mesh.gradients import clip_grad_norm
from harness.mesh.plan import REPLICATE, SHARD, TENSOR
from tests.support.net import JOB, Net, shard

FLAT, HSDP, REPLICAS = plan_mesh(2), plan_mesh(4, 2), plan_mesh(2, 2)


def trains(plan, **changes):
    harness.assert_trains_like_one_process(plan, **JOB | changes)


def times(factor, **options):
    """Scales the first layer's gradients, and leaves the forward pass as it is."""

    def scale(module, inputs, output):
        output.register_hook(lambda gradient: gradient * factor)

    def parallelize(model, mesh):
        model.first.register_forward_hook(scale)
        fully_shard(model, mesh=mesh, **options)

    return parallelize


def all_times(factor, **options):
    def scale(module, inputs, output):
        output.register_hook(lambda gradient: gradient * factor)

    def parallelize(model, mesh):
        model.register_forward_hook(scale)
        fully_shard(model, mesh=mesh, **options)

    return parallelize


def summing_ddp(model, mesh):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(
        None,
        lambda _, bucket: (
            dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])
        ),
    )
    return wrapped


def optimizer_first(model, mesh):
    optimizer = torch.optim.AdamW(model.parameters())
    return fully_shard(model, mesh=mesh), optimizer


def with_optimizer(make):
    return lambda model, mesh: (fully_shard(model, mesh=mesh), make(model))


def layer_by_layer(model, mesh):
    model.last.weight = nn.Parameter(model.first.weight.detach().clone())
    for unit in (model.first, model.last, model):
        fully_shard(unit, mesh=mesh)


def initialising_again(model, mesh):
    model.first.reset_parameters()
    shard(model, mesh)


def clip_by(norm_of):
    def clip(model, max_norm):
        gradients = [parameter.grad.to_local() for parameter in model.parameters()]
        norm = norm_of(sum(gradient.square().sum() for gradient in gradients))
        for gradient in gradients:
            gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    return {"clip": clip, "max_grad_norm": 0.1}


def clip_on_rank0(model, max_norm):
    return None if dist.get_rank() else clip_grad_norm(model.parameters(), max_norm)


def over_the_world(squares):
    dist.all_reduce(squares)
    return squares.sqrt()


def on_meta(make, *args):
    with torch.device("meta"):
        return make(*args)


def shard_then_initialise(model, mesh):
    shard(model, mesh)
    model.to_empty(device=harness.device())
    for parameter in model.parameters():
        nn.init.uniform_(parameter.detach().to_local())


def starting_from_the_rank(model, mesh):
    model.first.bias.data.fill_(dist.get_rank())


def recomputing_afresh(model, mesh):
    model.middle.forward = lambda rows: checkpoint(
        nn.Dropout.forward, model.middle, rows, use_reentrant=False, preserve_rng_state=False
    )
    shard(model, mesh)


def last_layer_split(seed_of):
    def parallelize(model, mesh):
        parallelize_module(model, mesh[TENSOR], {"last": ColwiseParallel(output_layouts=Replicate())})
        torch.manual_seed(seed_of())

    return parallelize


BF16 = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
TRAINING_FAULTS = {
    "summed gradients": (
        REPLICAS,
        {"parallelize": summing_ddp},
        r"At step 1 .* gradient of first.weight differs .* on ranks 0, 1.* 2 times .* the world size",
    ),
    "one gradient off by a thousandth": (
        FLAT,
        {"parallelize": times(1.001)},
        r"gradient of first.weight .* It is 1.001 times as large",
    ),
    "a halved gradient in bf16": (
        FLAT,
        {"parallelize": times(0.5, **BF16), "precision": torch.bfloat16},
        r"gradient of first.weight .* which is one over the world size",
    ),
    "all gradients off by 5% in bf16": (
        FLAT,
        {"parallelize": all_times(1.05, **BF16), "precision": torch.bfloat16},
        r"1\.0[45]\d* times as large",
    ),
    "a NaN gradient": (
        FLAT,
        {"parallelize": times(torch.nan)},
        r"gradient of first.weight differs .* up to inf",
    ),
    "a dropped replicate axis": (
        HSDP,
        {"parallelize": lambda model, mesh: shard(model, mesh[SHARD])},
        r"replicas of the gradient of first.weight differ \(rank 0: .*; rank 2: .*\nIt was not reduced",
    ),
    "swapped axes": (
        HSDP,
        {"parallelize": lambda model, mesh: shard(model, mesh[REPLICATE])},
        r"first.weight is split over the ranks \[0, 2\].* shard group \[0, 1\]",
    ),
    "no sharding": (FLAT, {"parallelize": lambda model, mesh: None}, "first.weight is not sharded"),
    "no TP": (
        plan_mesh(2, tensor=2),
        {"parallelize": lambda model, mesh: shard(model, mesh[SHARD])},
        "TP was not applied",
    ),
    "a norm that counts replicas twice": (
        HSDP,
        clip_by(over_the_world),
        r"the gradient norm .* 1.414 times as large, which is the square root of the replicate degree",
    ),
    "a norm of one shard": (FLAT, clip_by(torch.sqrt), r"the gradient norm is \S+ on rank 0, but"),
    "clipping on one replica": (
        REPLICAS,
        {"max_grad_norm": 0.1, "clip": clip_on_rank0},
        "the clipped gradient of first.weight differs from one process on rank 1",
    ),
    "masks that differ in a step that changes no weight": (
        plan_mesh(2, tensor=2),
        {
            "model": lambda: Net(nn.Dropout()),
            "parallelize": last_layer_split(seed_of=dist.get_rank),
            "optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0, foreach=False),
        },
        "At step 1 .* replicas of the gradient of first.weight differ",
    ),
    "no clipping": (
        FLAT,
        {"max_grad_norm": 0.1, "clip": lambda model, max_norm: None},
        "the clipped gradient of first.weight differs",
    ),
    "unequal initial replicas": (
        REPLICAS,
        {"seed": None},
        r"Before the first step, replicas of the weight first.weight differ \(rank 0: .*; rank 1: ",
    ),
    "weights that sharding changes": (FLAT, {"parallelize": initialising_again}, "Sharding must not change"),
    "an optimizer on stale parameters": (
        FLAT,
        {"parallelize": optimizer_first},
        "4 of its 4 are no longer in",
    ),
    "a parameter left out of the optimizer": (
        FLAT,
        {"parallelize": with_optimizer(lambda model: torch.optim.AdamW(model.first.parameters(), lr=0.01))},
        "the weight last.weight differs",
    ),
    "a wrong second moment": (
        FLAT,
        {
            "parallelize": with_optimizer(
                lambda model: torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.99))
            )
        },
        "At step 1 .* the optimizer state exp_avg_sq of first.weight .* 10 times as large",
    ),
    "untied weights": (
        FLAT,
        {"model": lambda: Net(tied=True), "parallelize": layer_by_layer},
        "first.weight and last.weight were one tied weight",
    ),
    "a buffer that to_empty leaves unset": (
        FLAT,
        {"model": lambda: on_meta(Net), "parallelize": shard_then_initialise},
        "The buffer offset was never initialised",
    ),
    "an initialisation that depends on the rank": (
        REPLICAS,
        {"parallelize": starting_from_the_rank},
        "Every rank had the same seed, so it depends on the rank in another way",
    ),
    "a wrong gradient beside dropout": (
        FLAT,
        {"model": lambda: Net(nn.Dropout()), "parallelize": times(2)},
        "gradient of first.weight .* 2 times as large",
    ),
    "recomputing with another dropout mask": (
        FLAT,
        {"model": lambda: Net(nn.Dropout()), "parallelize": recomputing_afresh},
        "activation checkpointing that does not keep the RNG state",
    ),
    "tensor-parallel ranks with their own masks": (
        plan_mesh(2, tensor=2),
        {"model": lambda: Net(nn.Dropout()), "parallelize": last_layer_split(seed_of=dist.get_rank)},
        "These are tensor-parallel ranks.* dropout with a different seed on each",
    ),
    "a layer that mixes samples": (
        FLAT,
        {"model": lambda: Net(nn.BatchNorm1d(5))},
        "the sharding is sound. Look for .* a layer that mixes samples",
    ),
}


@pytest.mark.costly
@pytest.mark.parametrize("fault", TRAINING_FAULTS)
def test_the_training_check_catches(fault):
    plan, changes, message = TRAINING_FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        trains(plan, **changes)
