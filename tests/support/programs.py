"""Helpers for tests that plant a fault in a small program."""

import inspect
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import harness


def ones(*size, **options):
    return torch.ones(size or 1, device=harness.device(), **options)


def cold_mesh(**axes):
    return init_device_mesh(harness.device().type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def total(group=None, **options):
    return dist.all_reduce(ones(), group=group, **options)


def marked_places(program):
    """`file.py:LINE` for each line of the program that ends in `# <-`."""
    lines, first = inspect.getsourcelines(program)
    file = Path(inspect.getsourcefile(program)).name
    places = [f"{file}:{first + index}" for index, line in enumerate(lines) if line.rstrip().endswith("# <-")]
    assert places, "the program marks no line"
    return places


def assert_names_its_lines(error, program):
    assert [place for place in marked_places(program) if place not in str(error)] == [], str(error)


def wait_until(condition, seconds=60):
    """The limit only keeps a failing test from hanging; it is not a speed target."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
