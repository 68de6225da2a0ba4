"""As a preload, it gives emulated ranks the world that ranks get on real NCCL, which carries CPU tensors."""

from harness.runtime.backends.emulated import Emulated

Emulated.carries_cpu_tensors = True
