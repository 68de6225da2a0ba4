"""The examples in the manual's pages on training and on Composer run as they are written."""

import re
from pathlib import Path

import pytest
import torch.distributed as dist

import harness

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_training_checkpoints_and_simulation():
    blocks = examples("training.md")
    assert len(blocks) == 3
    exec("\n".join(blocks), {"__name__": "manual"})


@pytest.mark.composer
def test_the_patch():
    def script():
        from harness.composer.subjects.trainer import composer_device

        type(composer_device()).dist_backend = str(dist.get_backend())
        names = {"__name__": "manual"}
        exec(examples("composer.md")[0], names)
        state = names["trainer"].state
        return tuple(state.device_mesh.shape), int(state.timestamp.batch)

    assert harness.run(script, world_size=4, preload=["composer"]) == [((2, 2), 2)] * 4
