"""Each subject trains as one process does."""

from itertools import product

import pytest
import torch

from harness import plan_mesh
from harness.composer.subjects import toy
from harness.training.checks.training import check_training, check_warm_groups
from tests.support.subjects import configured

PLANS = {
    "flat-3": (plan_mesh(3), None),
    "hsdp-2x2": (plan_mesh(4, 2), "ignored layout"),
    "hsdp-2x3": (plan_mesh(6, 2), "ignored layout"),
    "replicas-2x1": (plan_mesh(2, 2), "ignored layout"),
    "strided-2x2": (plan_mesh(4, grid=[[0, 2], [1, 3]]), "ignored layout"),
    "tp-2x2": (plan_mesh(4, tensor=2), "tp optimizer"),
    "hsdp-tp-2x2x2": (plan_mesh(8, 2, 2, 2), "tp optimizer"),
}
FEATURES = ("sgd", "no_reshard", "recompute", "accumulate", "clip", "bf16")
# On flat and on HSDP plans alike, each feature is both on and off. Any two features meet somewhere.
COVERING = [
    ("flat-3", ()),
    ("flat-3", FEATURES),
    ("hsdp-2x3", ("no_reshard", "recompute", "clip")),
    ("strided-2x2", ("sgd", "accumulate", "clip")),
    ("replicas-2x1", ("sgd", "recompute")),
    ("hsdp-2x2", ("accumulate", "bf16")),
    ("tp-2x2", ("sgd", "no_reshard", "bf16")),
    ("hsdp-tp-2x2x2", ("recompute", "accumulate", "clip")),
]
EVERYTHING = [
    (plan, tuple(feature for feature, on in zip(FEATURES, choice, strict=True) if on))
    for plan in ("flat-3", "hsdp-2x2", "hsdp-tp-2x2x2")
    for choice in product([False, True], repeat=len(FEATURES))
]


def case(name, features):
    plan, fault = PLANS[name]
    marks = [pytest.mark.known_fault(fault)] if fault else []
    marks += [] if (name, features) in COVERING else [pytest.mark.full_matrix]
    marks += [pytest.mark.costly] if name in ("hsdp-2x3", "hsdp-tp-2x2x2") else []
    return pytest.param(plan, features, id="+".join([name, *features]), marks=marks)


@pytest.mark.parametrize(("plan", "features"), [case(*pair) for pair in dict.fromkeys(COVERING + EVERYTHING)])
def test_it_trains_like_one_process(subject, plan, features):
    bf16 = "bf16" in features
    subject = configured(
        subject,
        reshard_after_forward="no_reshard" not in features,
        activation_checkpointing="recompute" in features,
        mixed_precision={"param_dtype": "bf16", "reduce_dtype": "fp32"} if bf16 else "FULL",
    )
    workload = toy.workload(
        plan,
        optimizer=toy.sgd if "sgd" in features else toy.adamw,
        microbatches=2 if "accumulate" in features else 1,
        max_grad_norm=0.05 if "clip" in features else None,
        precision=torch.bfloat16 if bf16 else None,
    )
    check_training(subject, plan, workload)


def test_bf16_is_really_in_use_and_too_coarse_for_the_fp32_tolerance(subject):
    plan = plan_mesh(2)
    with pytest.raises(AssertionError, match=r"At step 1 .* one process"):
        check_training(configured(subject, mixed_precision={"param_dtype": "bf16"}), plan, toy.workload(plan))


@pytest.mark.subjects("reference", "composer-patched")
def test_resharding_over_fewer_ranks_trains_and_its_own_groups_are_warm(subject):
    plan, subject = plan_mesh(4), configured(subject, reshard_after_forward=2)
    check_warm_groups(subject, plan, toy.workload(plan))
    check_training(subject, plan, toy.workload(plan, steps=2))


def test_the_toy_is_as_awkward_as_promised():
    model = toy.Toy(heads=3)
    assert model.net.embed.weight is model.net.head.weight
    assert len(dict(model.named_buffers())) == 2
    assert {1, 13} <= {len(parameter) for parameter in model.parameters()}  # empty shards, and uneven ones
    model(toy.workload(plan_mesh(8)).batches[0]).backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 0.1  # so clipping at 0.05 bites
