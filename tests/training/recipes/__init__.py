"""Small training loops in the style of well-known projects, each with correct variants and planted faults.

The faults are of kinds that users report, and that need no healthy run to be seen. The loops were written
for this suite and share no code with those projects. Which variant is a fault is model-labelled.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Loop(NamedTuple):
    name: str
    program: Callable[[], None]
    ranks: int
    rules: tuple[str, ...]  # any of which names its fault; none if it is correct


LOOPS: list[Loop] = []


def recipe(*correct, ranks=2, **faults):
    """Each variant is passed to the function by name. A fault's value is the rules that may report it."""

    def register(function):
        for variant, rules in (dict.fromkeys(correct, "") | faults).items():
            program = functools.partial(function, variant)
            LOOPS.append(Loop(f"{function.__name__}: {variant}", program, ranks, tuple(rules.split())))
        return function

    return register


def noise(*shape, seed=7):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def labelled(*shape, count=48, classes=4):
    return TensorDataset(noise(count, *shape), noise(count, classes, seed=8).argmax(1))


def shared_out(dataset, size=4, **options):
    return DataLoader(dataset, size, sampler=DistributedSampler(dataset), **options)


def mlp(inputs=8, outputs=4, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def mean_over_ranks(tensor, group=None):
    dist.all_reduce(tensor, group=group)
    return tensor.div_(dist.get_world_size(group))
