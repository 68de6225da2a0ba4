"""Emulated GPUs: real `cuda` tensors on CPU kernels, and "nccl" over gloo. It imports nothing else of ours.

`build` compiles `native/`, with no torch in the caller. `process` is the way in on a rank.
"""

installed = False


def is_installed() -> bool:
    """Whether this process has emulated GPUs. Asking imports no torch."""
    return installed
