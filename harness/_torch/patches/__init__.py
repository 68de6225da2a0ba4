"""The registry of every change that the harness makes to torch. Importing it changes nothing."""

from harness._torch.patches import cuda, distributed, training
from harness._torch.patches.patch import REGISTRY

__all__ = ["REGISTRY", "cuda", "distributed", "training"]
