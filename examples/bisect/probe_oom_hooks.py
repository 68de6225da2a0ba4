"""A probe that needs GPUs: which Composer lost track of FSDP1's hooks for automatic microbatching?"""

import pytest
from composer import Trainer
from composer.models import ComposerClassifier
from torch import nn


@pytest.mark.nccl_only
@pytest.mark.world_size(2)
def test_every_hook_can_be_removed():
    model = ComposerClassifier(nn.Linear(4, 2), num_classes=2)
    model.second = nn.Linear(4, 2)
    trainer = Trainer(model=model, parallelism_config={"fsdp": {}}, device_train_microbatch_size="auto")
    for handle in trainer.state.automicrobatch_fsdp_hook_handles:
        handle.remove()
    assert [name for name, module in model.named_modules() if module._backward_pre_hooks] == []
