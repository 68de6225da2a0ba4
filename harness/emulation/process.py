"""Gives this process emulated GPUs. The library must have been built."""

import functools
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness import emulation
from harness._torch import cuda
from harness._util import timing
from harness.emulation import (
    absent,
    cuda_api,
    data_parallel,
    devices,
    graphs,
    memory,
    nccl,
    operators,
    peaks,
    pinned,
    runtime,
    shapes,
    stand_ins,
    triton_kernels,
    unsupported,
)
from harness.emulation.runtime import Listener, native

USUAL_COUNT = 8  # until `configure`: what a test module sees as it is imported
_PARTS = operators, cuda_api, memory, peaks, graphs, pinned, data_parallel, nccl, triton_kernels, stand_ins


class Settings(NamedTuple):
    """The options of a run that have these names."""

    gpu_model: str | None = None
    gpu_memory: int | None = None
    stream_races: str = "error"
    shapes_only: bool = False
    only_ranks: str | None = None
    memory_snapshot: Any = None


@functools.cache
def install() -> None:
    """For the life of the process. It starts no thread, so the process may still be forked."""
    if torch.cuda.is_initialized() or not cuda.hide_real_gpus():
        raise RuntimeError("This process has found a real GPU, so it cannot have emulated ones.")
    seedings = cuda.early_seedings()
    native.set_patience(timing.KERNEL_WAITS)
    for part in *_PARTS, unsupported:
        part.install()
    emulation.installed = True
    configure(USUAL_COUNT, runtime.listener)
    for seed in seedings:
        seed()
    if not cuda.is_the_accelerator():
        raise RuntimeError(f"torch {torch.__version__} did not take the emulated GPUs.")


def configure(count: int, listener: Listener, settings: Any = None, node_folder: str | None = None) -> None:
    """`node_folder` is shared by the processes of a node, and as old as the run."""
    settings, runtime.listener = settings or Settings(), listener
    native.forget_error()
    native.set_races(settings.stream_races != "off")
    devices.configure(count, settings.gpu_model, settings.gpu_memory, node_folder)
    shapes.configure(settings.shapes_only, _start_of_run(node_folder) if settings.shapes_only else 0)
    absent.configure(settings.only_ranks and settings.present)
    triton_kernels.choose_the_interpreter()
    peaks.configure(settings.memory_snapshot)


def _start_of_run(node_folder: str | None) -> float:
    if not node_folder:
        return time.time()
    os.close(os.open(stamp := Path(node_folder, "began"), os.O_CREAT))  # the first process dates it
    return stamp.stat().st_mtime
