"""Which backend a run gets."""

from typing import NamedTuple

from harness._util.errors import BackendUnavailable, TooFewGpus
from harness.runtime.backends import gpus, named
from harness.runtime.backends.gloo import Gloo
from harness.runtime.backends.nccl import Nccl
from harness.runtime.backends.protocol import Backend


class Placement(NamedTuple):
    backend: str
    fell_back: bool = False  # to gloo, for want of GPUs


def place(requested: str, world_size: int, share_gpu: bool = False) -> Placement:
    backend = _preferred(requested)
    try:
        backend.refuse(world_size, share_gpu)
    except TooFewGpus:
        if requested != "auto":
            raise
        return Placement(Gloo.name, fell_back=True)
    return Placement(backend.name)


def _preferred(requested: str) -> Backend:
    if requested != "auto":
        return named(requested)
    return Nccl() if gpus.find().usable else Gloo()


def require_working(requested: str, strict: bool) -> None:
    """A broken GPU runner must not go green on gloo. `strict` extends that to `auto`."""
    if requested != "auto":
        named(requested).refuse(1, share_gpu=False)
    elif strict and (problem := gpus.find().problem):
        raise BackendUnavailable(
            f"this machine has an NVIDIA device that torch cannot use: {problem}. "
            "Fix that, or pass --ranks-backend=gloo."
        )


def describe(requested: str) -> str:
    backend = _preferred(requested)
    if backend.name != Gloo.name:
        return backend.describe()
    if requested != "auto":
        return f"{backend.describe()}, as asked"
    problem = gpus.find().problem
    why = f"the NVIDIA device is unusable: {problem}" if problem else "no GPU is visible"
    return f"{backend.describe()}, because {why}"
