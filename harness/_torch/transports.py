"""What blocks when, on each of torch's backends. Imports no torch."""

from typing import NamedTuple


class Transport(NamedTuple):
    """How one of torch's backends behaves. A group may have one for each kind of device."""

    name: str
    device: str
    queues: bool  # a call returns once it is queued, and a wait holds the stream rather than the host
    connects_lazily: bool  # the first use of a communicator blocks until its members arrive
    matches_tags: bool


GLOO = Transport("gloo", "cpu", queues=False, connects_lazily=False, matches_tags=True)
NCCL = Transport("nccl", "cuda", queues=True, connects_lazily=True, matches_tags=False)


def transport_of(config: str, device: str = "cuda") -> Transport:
    """What serves that device's tensors in a group, given `dist.get_backend_config(group)`."""
    return NCCL if device == NCCL.device and NCCL.name in config else GLOO
