"""The public checks refuse wrong arguments before they start any rank."""

import itertools

import pytest
import torch

import harness
from tests.support.net import JOB


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"batches": []}, ValueError, "from 1 to 100 batches"),
        ({"batches": itertools.repeat(torch.ones(8))}, ValueError, "from 1 to 100 batches"),
        (
            {"batches": [torch.ones(6)]},
            ValueError,
            r"6 samples, .* multiple of 4 \(4 data-parallel ranks x 1",
        ),
        (
            {"batches": [(torch.ones(8), torch.ones(4))]},
            ValueError,
            r"same number of samples, but it has \[4, 8\]",
        ),
        ({"batches": ["text"]}, ValueError, "but it has none"),
        ({"microbatches": 4}, ValueError, "multiple of 16"),
        ({"microbatches": 0}, ValueError, "at least 1"),
        ({"model": torch.nn.Linear(1, 1)}, TypeError, "a function that builds the model"),
        ({"parallelize": None}, TypeError, "parallelize must be a function"),
        ({"clip": min}, ValueError, "only if there is a max_grad_norm"),
        ({"max_grad_norm": 0}, ValueError, "above 0"),
        ({"precision": "bf16"}, TypeError, "such as torch.bfloat16"),
        ({"unsharded": "bias"}, TypeError, r"such as \['bias'\]"),
        ({"world_size": 2}, TypeError, "The plan sets the world size"),
    ],
)
def test_training(changes, error, message):
    with pytest.raises(error, match=message):
        harness.assert_trains_like_one_process(harness.plan_mesh(4), **JOB | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"batches": [torch.ones(8)]}, ValueError, "at least 2 batches"),
        ({"reshard_to": [harness.plan_mesh(3)]}, ValueError, "multiple of 3"),
        ({"reshard_to": [(2, 2)]}, TypeError, r"\(2, 2\) is not one"),
    ],
)
def test_checkpoints(changes, error, message):
    with pytest.raises(error, match=message):
        harness.assert_checkpoint_round_trips(harness.plan_mesh(4), save=min, load=min, **JOB | changes)
