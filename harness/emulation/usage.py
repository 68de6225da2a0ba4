"""How much memory a rank has needed, and the report on all ranks."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from harness._util.frames import Site
from harness._util.wording import in_units, listed, rank_table

USES = "weights", "gradients", "optimizer", "activations", "other"  # as `Use` in memory.h
_MOST_LINES = 5


class Usage(NamedTuple):
    """In bytes, on the rank's fullest GPU. Real GPUs give only the first two."""

    allocated: int
    reserved: int
    when: str = ""
    uses: tuple[int, ...] = ()  # of `allocated`
    card: str = ""
    total: int = 0
    overhead: int = 0  # CUDA's context, NCCL's buffers, and the other processes on that GPU
    ran_out: bool = False
    host: int = 0
    made_up: tuple[tuple[str, str], ...] = ()  # on shapes alone: what such values did, and where

    @property
    def spare(self) -> int:
        return self.total - self.reserved - self.overhead


class Holdings(NamedTuple):
    """What has outlived a step on a rank's GPUs."""

    by_line: dict[Site, tuple[int, int]]  # how many blocks, and their bytes
    spare: int  # beside the peak so far


def _lines(usage: Usage) -> list[str]:
    peak = f"{in_units(usage.reserved)} reserved, {in_units(usage.allocated)} allocated"
    if not usage.card:
        return [peak]
    parts = [f"{use} {in_units(size)}" for use, size in zip(USES, usage.uses, strict=True) if size]
    lines = [f"{peak}, {usage.when}", ", ".join(parts)]
    if usage.overhead:
        lines.append(f"and {in_units(usage.overhead)} for CUDA, NCCL and other processes")
    return lines


def report(by_rank: Mapping[int, Usage], hosts: Mapping[int, str], shapes_only: bool, per_node: int) -> str:
    """`per_node` ranks share a host, of which some may not have run."""
    table = rank_table({rank: _lines(usage) for rank, usage in sorted(by_rank.items())})
    fullest = min(by_rank.values(), key=lambda usage: usage.spare)
    if not fullest.card:
        return f"Peak memory:\n{table}"
    source = ", from shapes alone" if shapes_only else ""
    if any(usage.ran_out for usage in by_rank.values()):
        verdict = "it ran out"
    else:
        verdict = f"it fits, with {in_units(max(fullest.spare, 0))} to spare"
    used: Counter[str | None] = Counter()
    for rank, usage in by_rank.items():
        used[hosts.get(rank)] += usage.host
    ran = Counter(hosts.get(rank) for rank in by_rank)
    host = max(used[node] * max(per_node, ran[node]) // ran[node] for node in used)
    lines = [
        f"Peak memory on {fullest.card} ({in_units(fullest.total)}){source}: {verdict}.",
        table,
        f"  host: about {in_units(host)} on the fullest node",
    ]
    places: dict[str, list[str]] = {}
    for what, line in dict.fromkeys(each for usage in by_rank.values() for each in usage.made_up):
        places.setdefault(what, []).append(line)
    return "\n".join(
        lines + [f"{what}, at {listed(found, limit=_MOST_LINES)}." for what, found in places.items()]
    )
