"""What Composer can do only with CUDA: FSDP1, and models that are on meta on every rank."""

from dataclasses import replace

import pytest
import torch

from harness import plan_mesh
from harness.checks import toy
from harness.checks.checkpoints import check_resumes, saved_run
from harness.checks.training import check_training
from harness.subjects import Settings

pytestmark = [pytest.mark.nccl_only, pytest.mark.subjects("composer", "composer-patched")]
HSDP = plan_mesh(4, replicate=2)


def hybrid_shard(subject, **fsdp):
    return replace(subject, settings=Settings({"sharding_strategy": "HYBRID_SHARD", **fsdp}, fsdp_version=1))


def on_meta():
    with torch.device("meta"):
        return toy.Toy(heads=3)


def test_fsdp1_hybrid_shard_trains_like_one_process(subject):
    check_training(hybrid_shard(subject), HSDP, toy.workload(HSDP, max_grad_norm=0.05))


@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_fsdp1_hybrid_shard_resumes(subject, kind):
    with saved_run(hybrid_shard(subject, state_dict_type=kind), HSDP, toy.workload(HSDP)) as saved:
        check_resumes(saved, HSDP)


@pytest.mark.parametrize(
    "plan",
    [plan_mesh(2), pytest.param(HSDP, marks=pytest.mark.known_fault("ignored layout"))],
    ids=["flat", "hsdp"],
)
def test_a_model_on_meta_everywhere_gets_equal_replicas_and_trains(subject, plan):
    check_training(subject, plan, toy.workload(plan, model=on_meta, seed=None))
