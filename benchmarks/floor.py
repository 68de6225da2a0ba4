"""The least that any watch written in Python adds to a collective."""

import sys
import time

import torch
import torch.distributed as dist

from harness._torch import compat


def empty_hook(call, *args):
    return call(*args)


def noting_hook(call, tensors, group, *args):
    """Reads what a report needs, and neither keeps nor sends it."""
    frame = sys._getframe()
    while frame.f_code is not microseconds_a_collective.__code__:
        frame = frame.f_back
    _ = dist.ProcessGroup.unbox(group).group_name, tensors[0].shape, tensors[0].dtype, frame.f_lineno
    result = call(tensors, group, *args)
    dist.Work.unbox(result[-1])
    return result


def microseconds_a_collective(hook=None):
    if hook:
        compat.expose_reduce_ops()
        redispatch = compat.redispatcher(torch.ops.c10d.allreduce_.default)

        def kernel(keys, *args):
            return hook(lambda *args: redispatch(keys & compat.BELOW_BACKEND_SELECT, *args), *args)

        library = torch.library.Library("c10d", "IMPL")
        library.impl("allreduce_", kernel, "BackendSelect", with_keyset=True)
    tensor = torch.zeros(1)
    dist.all_reduce(tensor)  # the ranks start the clock together
    start = time.perf_counter()
    for _ in range(1000):
        dist.all_reduce(tensor)
    return (time.perf_counter() - start) / 1000 * 1e6
