"""What the C++ calls, by name."""

from typing import Any

import torch

from harness.emulation import devices, runtime
from harness.emulation.attention import choose_attention
from harness.emulation.communicator import abort_on
from harness.emulation.cuda_api import synchronized
from harness.emulation.graphs import before_captured_kernel, capture_kernel
from harness.emulation.memory import out_of_memory
from harness.emulation.nccl import Group as make_group
from harness.emulation.rules import apply_rule
from harness.emulation.runtime import Access, Line, StreamOwner, stream_owners
from harness.emulation.shapes import invent
from harness.emulation.unsupported import refuse
from harness.emulation.workers import run_later

__all__ = [
    "abort_on",
    "apply_rule",
    "before_captured_kernel",
    "capture_kernel",
    "choose_attention",
    "invent",
    "make_group",
    "out_of_memory",
    "refuse",
    "run_later",
    "synchronized",
]


def author_of(file: str) -> int:
    return int(runtime.listener.author_of(file))


def stream_made(stream: torch.Stream, site: Any) -> None:
    stream_owners[stream.stream_id] = StreamOwner(made_at=Line(*site))


def first_use(device: int, site: Any) -> None:
    devices.make_context(device, Line(*site))


def race(*sides: Any) -> None:
    def access(op: str, writes: bool, freed: bool, stream: torch.Stream | None, site: Any) -> Access:
        owner = stream_owners.get(stream.stream_id if stream else 0, StreamOwner())
        return Access(op, writes, freed, stream, owner, Line(*site))

    runtime.listener.race(*(access(*side) for side in sides))
