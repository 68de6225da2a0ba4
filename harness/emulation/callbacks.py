"""What the C++ calls, by name."""

from collections import Counter
from typing import Any

import torch

from harness._util.wording import in_units
from harness.emulation import runtime
from harness.emulation.attention import choose_attention
from harness.emulation.nccl import Group as make_group
from harness.emulation.runtime import Access, Line, StreamOwner, native, stream_owners
from harness.emulation.unsupported import refuse
from harness.emulation.workers import run_later

__all__ = ["choose_attention", "make_group", "refuse", "run_later"]

_MOST_HOLDERS = 5


def author_of(file: str) -> int:
    return int(runtime.listener.author_of(file))


def stream_made(stream: torch.Stream, site: Any) -> None:
    stream_owners[stream.stream_id] = StreamOwner(made_at=Line(*site))


def race(*sides: Any) -> None:
    def access(op: str, writes: bool, freed: bool, stream: torch.Stream | None, site: Any) -> Access:
        owner = stream_owners.get(stream.stream_id if stream else 0, StreamOwner())
        return Access(op, writes, freed, stream, owner, Line(*site))

    runtime.listener.race(*(access(*side) for side in sides))


def out_of_memory(device: int, wanted: int, site: Any, blocks: list[tuple[Any, int]]) -> str:
    held: Counter[str] = Counter()
    for made_at, size in blocks:
        held[str(Line(*made_at))] += size
    usage = native.usage(device)
    lines = [
        f"CUDA out of memory. Tried to allocate {in_units(wanted)} at {Line(*site)}. Emulated GPU {device} "
        f"has a total capacity of {in_units(usage.limit)}, of which {in_units(usage.now)} is allocated.",
        *["Most of it was allocated at:"] * bool(held),
        *(f"  {in_units(size):>11}  {line}" for line, size in held.most_common(_MOST_HOLDERS)),
    ]
    return "\n".join(lines)
