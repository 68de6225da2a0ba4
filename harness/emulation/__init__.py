"""Emulated GPUs: real `cuda` tensors on CPU kernels, and "nccl" over gloo.

`build` compiles `native/`, and `process` is the way in. `build`, `models` and `usage` need no torch.
"""

import os

# If CUDA_VISIBLE_DEVICES has the value of this variable, it is about the machine's own GPUs.
REAL_GPUS = "MESH_HARNESS_REAL_GPUS"
installed = False


def is_installed() -> bool:
    """Whether this process has emulated GPUs. Asking imports no torch."""
    return installed


def disregard_visible_devices() -> None:
    """What the variable says now stays true of real GPUs, and hides no emulated one."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        os.environ[REAL_GPUS] = os.environ["CUDA_VISIBLE_DEVICES"]
