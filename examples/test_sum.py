import pytest
import torch
import torch.distributed as dist

import harness


@pytest.mark.world_size(2, 4)
def test_sum():
    total = torch.ones(1, device=harness.device())
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()
