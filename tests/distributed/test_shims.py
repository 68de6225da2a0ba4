"""FSDP2 averages gradients on gloo under every torch that we support, which 2.7 and 2.8 need help with."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness
from harness._torch import compat
from harness.intercept import chain
from harness.intercept.average import AverageBySumming


def gradient(plan):
    model = fully_shard(nn.Linear(1, 4, bias=False), mesh=harness.build_mesh(plan))
    model(torch.full((1,), float(dist.get_rank()))).sum().backward()
    return model.weight.grad.full_tensor().flatten().tolist()


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("replicate", [None, 2])
def test_gradients_are_averaged(ranks, replicate, watch):
    plan = harness.plan_mesh(4, replicate=replicate)
    assert ranks.run(gradient, plan, world_size=4, backend="gloo", watch=watch) == [[1.5] * 4] * 4


@pytest.mark.world_size(2, backend="gloo")
def test_averaging_leaves_the_input_of_a_reduce_scatter_alone():
    given, result = torch.full((2,), 2.0 * dist.get_rank()), torch.empty(1)
    dist.reduce_scatter_tensor(result, given, dist.ReduceOp.AVG)
    assert (result.item(), given.tolist()) == (1, [2.0 * dist.get_rank()] * 2)


def test_without_the_shim_an_old_gloo_sums(ranks):
    def without_the_shim():
        if compat.GLOO_AVERAGES:
            pytest.skip("this torch's gloo can average")
        chain.remove(next(each for each in chain.interceptors if isinstance(each, AverageBySumming)))
        return gradient(harness.plan_mesh(4))

    assert ranks.run(without_the_shim, world_size=4, backend="gloo") == [[6.0] * 4] * 4
