"""Holds back a call that does not fit its peers', before gloo can abort or return garbage.

Each rank publishes a digest of its call, then reads its peers', so the later of two always sees the
earlier. The gate only delays: the verdict comes from the records.
"""

import mmap
import os
import zlib
from typing import Any, NamedTuple, Protocol

from harness._util import clock, timing
from harness.hangs.records import Call
from harness.intercept.chain import Refusal

_ROWS = 1024


class Claim(NamedTuple):
    """Something that a call's members must agree on."""

    topic: str
    topic_digest: int
    digest: int


def claims_of(call: Call) -> tuple[Claim, ...]:
    if not call.terms or len(call.members) == 1:
        return ()
    claims: dict[str, object] = {call.lane: call.terms}
    if call.splits:  # each pair of members must agree on what passes between them, both ways
        for peer, sent, expected in zip(call.members, *call.splits, strict=True):
            low, high = sorted((call.rank, peer))
            claims[f"{call.lane} {low} {high}"] = (sent, expected) if call.rank == low else (expected, sent)
    return tuple(Claim(topic, _digest(topic), _digest(claim)) for topic, claim in claims.items())


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())  # `hash` differs between spawned ranks


class Gate(Protocol):
    def pass_through(self, call: Call, position: int, claims: tuple[Claim, ...]) -> None:
        """Publish this rank's claims, and hold it back if a peer has published others."""


class TableGate:
    """For ranks of one machine, which share a table in memory."""

    def __init__(self, descriptor: int, world_size: int) -> None:
        os.ftruncate(descriptor, size := _ROWS * world_size * 8)
        self._cells = memoryview(mmap.mmap(descriptor, size)).cast("Q")
        self._width = world_size

    def pass_through(self, call: Call, position: int, claims: tuple[Claim, ...]) -> None:
        cells, clash = self._cells, False
        for _, topic, digest in claims:
            slot = (topic + position) & 0xFFFFFFFF or 1
            mine, row = slot << 32 | digest, slot % _ROWS * self._width
            cells[row + call.rank] = mine
            for cell in cells[row : row + self._width]:
                if cell != mine and cell >> 32 == slot:
                    clash = True
        if clash:
            clock.sleep(timing.HOLD_MISMATCH)


class StoreGate:
    """For several nodes, at the price of a trip to the store for each call."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def pass_through(self, call: Call, position: int, claims: tuple[Claim, ...]) -> None:
        clash = False
        for topic, _, digest in claims:
            if position > _ROWS and call.rank == call.members[0]:
                self._store.delete_key(f"{topic}/{position - _ROWS}")
            clash |= self._store.compare_set(f"{topic}/{position}", "", str(digest)).decode() != str(digest)
        if clash:
            # These ranks are not killed, so the call must never be made. Topics here cannot collide.
            clock.sleep(timing.UNTIL_PEERS_ARE_FREED)
            raise Refusal(RuntimeError("this call does not fit its peers', so it was not made"))
