"""A probe: which Composer changed my numbers? The first revision that it runs on sets the standard."""

from pathlib import Path

import torch
from composer import Trainer
from composer.models import ComposerClassifier

import harness

STANDARD = Path("standard.record")


def train():
    torch.manual_seed(0)
    batches = [(torch.randn(4, 5), torch.randint(3, (4,))) for _ in range(3)]
    model = ComposerClassifier(torch.nn.Linear(5, 3), num_classes=3)
    Trainer(model=model, train_dataloader=batches, device_train_microbatch_size=2, max_duration="3ba").fit()


def test_it_trains_as_the_standard_did(ranks, tmp_path):
    if not STANDARD.exists():
        ranks.run(train, record=STANDARD)
    ranks.run(train, record=tmp_path)
    harness.assert_same_training(STANDARD, tmp_path)
