"""The one piece of work that every suite times."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

TESTS = int(os.environ.get("BENCH_TESTS", "3"))


def reduce_on_each_axis():
    total = torch.ones(1)
    for group in init_device_mesh("cpu", (2, 2)).get_all_groups():
        dist.all_reduce(total, group=group)
    assert total.item() == 4


def with_tests(test):
    """A class decorator that adds `TESTS` copies of a test method."""

    def add(case):
        for index in range(TESTS):
            setattr(case, f"test_{index:03}", lambda self: test(self))
        return case

    return add
