"""Gives this process emulated GPUs. The library must have been built."""

import functools
import os
import sys

import torch

from harness import emulation
from harness.emulation import cuda_api, nccl, operators, runtime, unsupported
from harness.emulation.runtime import Listener, native

CAPACITY = 80 << 30
USUAL_COUNT = 8  # until `configure`: what a test module sees as it is imported
_UNSEEDED = 67280421310721  # c10::default_rng_seed_val


@functools.cache
def install() -> None:
    """For the life of the process. It starts no thread, so the process may still be forked."""
    if torch.cuda.is_initialized():
        raise RuntimeError("This process has used a real GPU, so it cannot have emulated ones.")
    _hide_real_gpus()
    native.configure(USUAL_COUNT, True)
    operators.install()
    cuda_api.install()
    nccl.install()
    unsupported.install()
    emulation.installed = True
    configure(USUAL_COUNT, runtime.listener)
    if torch._C._get_accelerator().type != "cuda":
        raise RuntimeError(f"torch {torch.__version__} did not take the emulated GPUs.")


def _hide_real_gpus() -> None:
    """The driver reads the variable once, so the program cannot bring them back later."""
    before, os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES"), ""
    if sys.platform == "linux" and torch.version.cuda and torch._C._cuda_getDeviceCount():
        raise RuntimeError(
            f"The CUDA driver has already found the GPUs {before or ''}, so they cannot be hidden."
        )


def configure(count: int, listener: Listener, memory: int | None = None, races: bool = True) -> None:
    runtime.listener, cuda_api.capacity = listener, memory or CAPACITY
    native.configure(count, races)
    native.forget_error()
    generators = torch.cuda.default_generators = tuple(map(native.default_generator, range(count)))
    for device, generator in enumerate(generators):
        native.usage(device).limit = cuda_api.capacity
        if generator.initial_seed() == _UNSEEDED:  # as on a GPU, each process has its own
            generator.seed()


def peak_memory() -> int:
    return max((int(native.usage(device).highest) for device in range(native.device_count())), default=0)
