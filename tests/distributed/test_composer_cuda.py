"""What Composer can do only with CUDA: FSDP1, and models that are on meta on every rank."""

import os
import re
from dataclasses import replace

import pytest
import torch

import harness
from harness import plan_mesh
from harness.composer.subjects import toy
from harness.composer.subjects.protocol import Settings
from harness.training.checks.checkpoints import check_resumes, saved_run
from harness.training.checks.drive import build
from harness.training.checks.training import check_training

pytestmark = [pytest.mark.nccl_only, pytest.mark.subjects("composer", "composer-patched")]
HSDP = plan_mesh(4, replicate=2)


def hybrid_shard(subject, **fsdp):
    return replace(subject, settings=Settings({"sharding_strategy": "HYBRID_SHARD", **fsdp}, fsdp_version=1))


def on_meta():
    with torch.device("meta"):
        return toy.Toy(heads=3)


def test_fsdp1_hybrid_shard_trains_like_one_process(subject):
    check_training(hybrid_shard(subject), HSDP, toy.workload(HSDP, max_grad_norm=0.05))


@pytest.mark.subjects("composer")
@pytest.mark.filterwarnings("ignore:First-use hazard")
def test_fsdp1_with_tp_trains_like_one_process(subject):
    plan = plan_mesh(4, tensor=2)
    check_training(replace(subject, settings=Settings(fsdp_version=1)), plan, toy.workload(plan))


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


def test_a_users_own_trainer_starts_on_our_world(subject, ranks):
    def program():
        from composer import Trainer
        from composer.models import ComposerClassifier

        subject.prepare()
        build(toy.workload(HSDP))
        trainer = Trainer(model=ComposerClassifier(torch.nn.Linear(2, 2), num_classes=2))
        return type(trainer.state.device).__name__, os.environ["NVIDIA_TF32_OVERRIDE"]

    assert ranks.run(program, preload=subject.preload) == [("DeviceGPU", "0")] * 2


@pytest.mark.subjects("composer-patched")
@pytest.mark.parametrize("schedule", [None, 1])
def test_hsdp_has_the_first_use_hazard_until_the_sync_fix(subject, schedule, recwarn):
    def hazards(subject):
        recwarn.clear()
        check_training(subject, HSDP, toy.workload(HSDP, steps=1), backend="emulated", schedule=schedule)
        return [str(each.message) for each in recwarn if each.category is harness.GpuWarning]

    both_calls = r"first use +all_reduce on \w+_replicate\n.*\n +in flight +reduce_scatter on \w+_shard"
    found = hazards(replace(subject, without=("warm_up",)))
    assert [text for text in found if re.search(both_calls, text) and "harness.warm_up(mesh)" in text], found
    assert hazards(subject) == []
