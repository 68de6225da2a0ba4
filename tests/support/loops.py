"""The parts of a user's own training loop, to plant faults in."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import harness

ROWS = torch.randn(64, 4, generator=torch.Generator().manual_seed(1))


def network(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), *(middle or [nn.Tanh()]), nn.Linear(6, 2)).to(harness.device())


def ddp(*middle, **options):
    return DistributedDataParallel(network(*middle), **options)


def tensor_parallel(mesh):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=Replicate())}
    return parallelize_module(network(), mesh, plan)


def loader(**sampling):
    return DataLoader(ROWS, batch_size=4, sampler=DistributedSampler(ROWS, **sampling))


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01} | options)


def backward(model, rows):
    model(rows.to(harness.device())).square().mean().backward()


def train(model, optimizer=None, batches=None, before_step=lambda step: None, holding=contextlib.nullcontext):
    optimizer = optimizer or adam(model)
    for step, rows in enumerate(loader() if batches is None else batches, 1):
        with holding():
            backward(model, rows)
        before_step(step)
        optimizer.step()
        optimizer.zero_grad()


def average_by_hand(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()
