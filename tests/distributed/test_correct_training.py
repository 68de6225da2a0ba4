"""The public training check passes correct code, and gives no verdict where a fault could not show."""

from collections import UserDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.nn.parallel import DistributedDataParallel

import harness
from harness import plan_mesh
from tests.distributed.test_planted_training_faults import (
    BF16,
    FLAT,
    HSDP,
    REPLICAS,
    clip_by,
    last_layer_split,
    on_meta,
    over_the_world,
    shard_then_initialise,
    times,
    trains,
)
from tests.support.net import JOB, Net


def fsdp1(model, mesh):
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh}
    return FullyShardedDataParallel(model, device_id=harness.device(), use_orig_params=True, **hybrid)


def telling_on_rank0(model, max_norm):
    norm = clip_by(over_the_world)["clip"](model, max_norm)
    return None if dist.get_rank() else norm


CORRECT = {
    "DDP": (REPLICAS, {"parallelize": lambda model, mesh: DistributedDataParallel(model), "seed": None}),
    "FSDP1": (HSDP, {"parallelize": fsdp1, "max_grad_norm": 0.1}),
    "FSDP1's flat parameters": (
        FLAT,
        {
            "model": lambda: Net(tied=True),
            "parallelize": lambda model, mesh: FullyShardedDataParallel(model, device_id=harness.device()),
        },
    ),
    "a norm that only rank 0 tells": (FLAT, {"max_grad_norm": 0.1, "clip": telling_on_rank0}),
    "a model on meta": (
        FLAT,
        {"model": lambda: on_meta(nn.Linear, 5, 5), "parallelize": shard_then_initialise},
    ),
    "dropout": (HSDP, {"model": lambda: Net(nn.Dropout()), "microbatches": 2}),
    "dropout under TP": (
        plan_mesh(2, tensor=2),
        {"model": lambda: Net(nn.Dropout()), "parallelize": last_layer_split(seed_of=int)},
    ),
    "noise in the loss": (
        FLAT,
        {"loss": lambda model, rows: (model(rows) - torch.rand_like(rows)).square().mean()},
    ),
    "a scheduler": (FLAT, {"scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1)}),
    "a tokenizer's batch": (
        FLAT,
        {
            "batches": [UserDict(rows=rows) for rows in JOB["batches"]],
            "loss": lambda model, batch: model(batch.data["rows"]).square().mean(),
        },
    ),
    "its own clipping": (FLAT, clip_by(over_the_world)),
    "kinks in bf16": (
        FLAT,
        {"model": lambda: Net(nn.ReLU()), "parallelize": times(1, **BF16), "precision": torch.bfloat16},
    ),
    # Its true gradient is 0, so Adam turns rounding into steps of full size.
    "a bias that cancels": (
        FLAT,
        {"loss": lambda model, rows: model(rows).unflatten(0, (-1, 2)).diff(dim=1).square().mean()},
    ),
}


@pytest.mark.costly
@pytest.mark.parametrize("case", CORRECT)
def test_the_training_check_passes(case):
    plan, changes = CORRECT[case]
    trains(plan, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda model, rows: torch.nan * model(rows).sum()}, "not finite"),
        ({"loss": lambda model, rows: 0 * model(rows).sum()}, "a fault could not show"),
    ],
    ids=["no number", "no gradient"],
)
def test_the_training_check_gives_no_verdict_on(changes, message):
    with pytest.raises(ValueError, match=message):
        trains(FLAT, **changes)
