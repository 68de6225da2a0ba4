"""Holds back a call that does not fit its peers', before gloo can abort or return garbage.

Each rank publishes a digest of its call, then reads its peers', so the later of two always sees the
earlier. The gate only delays: the verdict comes from the records.
"""

import functools
import mmap
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

from harness.watch.records import Call

_ROWS = 1024
_UNTIL_PEERS_ARE_FREED = 1.0
_HOLD_SECONDS = 3.0  # the run is stopped well within this, unless two digests merely collided


def table_bytes(world_size: int) -> int:
    return _ROWS * world_size * 8


class Gate(ABC):
    def pass_through(self, call: Call) -> None:
        clash = self._clashes(call, call.lane, call.terms)
        if call.splits:  # each pair of members must agree on what passes between them, both ways
            for peer, sent, expected in zip(call.members, *call.splits, strict=True):
                low, high = sorted((call.rank, peer))
                sizes = (sent, expected) if call.rank == low else (expected, sent)
                clash |= self._clashes(call, f"{call.lane} {low} {high}", sizes)
        if clash:
            self._hold()

    def _hold(self) -> None:
        time.sleep(_HOLD_SECONDS)

    @abstractmethod
    def _clashes(self, call: Call, topic: str, claim: Hashable) -> bool:
        """Publish this rank's claim, and tell whether a peer has published another."""


class TableGate(Gate):
    """For ranks of one machine, which share a table in memory."""

    def __init__(self, descriptor: int, world_size: int) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, table_bytes(world_size))).cast("Q")
        self._width = world_size

    def _clashes(self, call: Call, topic: str, claim: Hashable) -> bool:
        slot = zlib.crc32(topic.encode(), call.position & 0xFFFFFFFF) or 1
        mine = slot << 32 | _digest(claim)
        row = slot % _ROWS * self._width
        self._cells[row + call.rank] = mine
        for cell in self._cells[row : row + self._width].tolist():  # faster than any()
            if cell != mine and cell >> 32 == slot:
                return True
        return False


class StoreGate(Gate):
    """For several nodes, at the price of a trip to the store for each call that gloo serves."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def _hold(self) -> None:
        # These ranks are not killed, so the call must never be made. Digests here cannot collide.
        time.sleep(_UNTIL_PEERS_ARE_FREED)
        raise RuntimeError("this call does not fit its peers', so it was not made")

    def _clashes(self, call: Call, topic: str, claim: Hashable) -> bool:
        if call.on_device:
            return False
        if call.position > _ROWS and call.rank == call.members[0]:
            self._store.delete_key(f"{topic}/{call.position - _ROWS}")
        mine = str(_digest(claim))
        return bool(self._store.compare_set(f"{topic}/{call.position}", "", mine).decode() != mine)


@functools.lru_cache(maxsize=1024)
def _digest(claim: Hashable) -> int:
    return zlib.crc32(repr(claim).encode())  # `hash` differs between spawned ranks
