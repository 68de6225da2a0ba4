"""Holds back a call that does not fit its peers', before gloo can abort or return garbage.

Ranks of one machine share a table. Each writes a digest of its call, then reads its peers', so the
later of two always sees the earlier. The gate only delays: the verdict comes from the records.
"""

import mmap
import time
import zlib

from harness.watch.records import Call

_ROWS = 1024
_HOLD_SECONDS = 3.0  # the run is stopped well within this, unless two digests merely collided


def table_bytes(world_size: int) -> int:
    return _ROWS * world_size * 8


class Gate:
    def __init__(self, descriptor: int, world_size: int) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, table_bytes(world_size))).cast("Q")
        self._width = world_size

    def pass_through(self, call: Call) -> None:
        clashes = [self._clashes(call, call.lane, call.terms)]
        if call.splits:  # each pair of members must agree on what passes between them, both ways
            for peer, sent, expected in zip(call.members, *call.splits, strict=True):
                low, high = sorted((call.rank, peer))
                sizes = (sent, expected) if call.rank == low else (expected, sent)
                clashes.append(self._clashes(call, f"{call.lane} {low} {high}", sizes))
        if any(clashes):
            time.sleep(_HOLD_SECONDS)

    def _clashes(self, call: Call, topic: str, claim: object) -> bool:
        slot = zlib.crc32(topic.encode(), call.position & 0xFFFFFFFF) or 1
        mine = slot << 32 | zlib.crc32(repr(claim).encode())
        row = slot % _ROWS * self._width
        self._cells[row + call.rank] = mine
        return any(cell >> 32 == slot and cell != mine for cell in self._cells[row : row + self._width])
