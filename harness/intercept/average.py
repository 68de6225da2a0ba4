"""Gives an old gloo the AVG that it lacks, and so lets FSDP2 and HSDP train on it."""

import atexit
import functools
import os
from typing import Any

import torch

from harness._torch import compat
from harness._torch.c10d import tree_map
from harness._torch.patches.distributed import give_cpu_streams_events
from harness.intercept import chain, tap
from harness.intercept.signatures import OPS


class AverageBySumming(chain.Interceptor):
    """A SUM of divided inputs needs no step after the wait."""

    order = chain.Order.REWRITE
    ops = tuple(name for name in OPS if "reduce" in name)

    def call(self, use: chain.Use, arguments: dict[str, Any]) -> None:
        if use.signature.reduce_op != "AVG" or use.transport.name != "gloo":
            return
        size = len(use.group.members)
        with torch.no_grad():
            for tensor in arguments.get("tensors", ()):  # an in-place op
                tensor.div_(size)
            for name in arguments.keys() & {"input_tensor", "input_tensors", "inputs"}:
                arguments[name] = tree_map(lambda part: part / size, arguments[name])
        arguments["reduce_op"] = torch.classes.c10d.ReduceOp()  # SUM

    def broke(self, error: Exception) -> None:
        if not chain.on_broken:  # the patch in a user's job, where no run is there to fail
            atexit.register(os._exit, 1)


@functools.cache
def fix_old_gloo() -> None:
    give_cpu_streams_events()
    if not compat.GLOO_AVERAGES:
        tap.add(AverageBySumming())
