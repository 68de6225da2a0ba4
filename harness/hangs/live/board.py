"""Numbered notices in the job's own store, and the ranks' answers to them. All of it is JSON."""

import json
import select
import socket
import zlib
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch.distributed as dist

from harness._torch import c10d
from harness._util import clock, timing

_PREFIX = "mesh-harness/attach"
_LARGEST_ANSWER, _AT_ONCE = 2**24, 64


class Board:
    """Ranks poll, because TCPStore's `wait` cannot be broken off: it would log an error as the job ends."""

    def __init__(self, store: Any, world_size: int) -> None:
        self._root = c10d.root_of(store)
        self.period = max(timing.ATTACH_TICK, world_size / timing.ATTACH_ASKS_A_SECOND)
        self.address: tuple[Any, Any] = getattr(self._root, "host", None), getattr(self._root, "port", None)
        self.lost: OSError | None = None  # as it is when the rank that holds it comes to its end
        self.next = 0  # the first notice that this rank has not read
        self._asked_at = -self.period
        # torch's client logs a stack trace when the server has gone. An idle connection tells us first.
        self._idle: socket.socket | None = None
        self._closing = select.poll()
        if isinstance(self._root, dist.TCPStore):
            host, port, self._root = self._root.host, self._root.port, None  # or it would outlive its group
            try:
                self._idle = socket.create_connection((host, port), timing.STORE_ANSWER)
                self._closing.register(self._idle, select.POLLIN)
            except OSError as error:
                self.lost = error

    @cached_property
    def _store(self) -> Any:
        """A connection of its own, because the job's may be stuck in a wait."""
        own = self._root or dist.TCPStore(*self.address, timeout=timedelta(seconds=timing.STORE_ANSWER))
        return dist.PrefixStore(_PREFIX, own)

    def close(self) -> None:
        if self._idle:
            self._idle.close()

    def read(self, is_stalled: bool) -> Any:
        """The next notice, if there is one. A store other than TCPStore is asked only at a stall."""
        if self._closing.poll(0):
            self.lost = self.lost or ConnectionError("its connection was closed")
        if self.lost or not (self._idle or is_stalled) or clock.monotonic() < self._asked_at + self.period:
            return None
        try:
            notice = self.take() if self._store.check([f"notice/{self.next}"]) else None
        except dist.DistError as error:
            self.lost, notice = ConnectionError(str(error)), None
        self._asked_at = self._asked_at if notice else clock.monotonic()
        return notice

    def take(self) -> Any:
        """The next notice, which is known to be there."""
        self.next += 1
        return json.loads(self._store.get(f"notice/{self.next - 1}"))

    def is_latest(self) -> bool:
        """Whether no notice follows the one just read. Those of earlier attempts are still there."""
        return not self._store.check([f"notice/{self.next}"])

    def post(self, notice: Any) -> bool:
        """False if another rank has been quicker. Either way it is the next to be read."""
        if self.lost:
            raise ConnectionError(f"the job's store is lost: {self.lost}")
        text = json.dumps(notice)
        return bool(self._store.compare_set(f"notice/{self.next}", "", text) == text.encode())

    def answer(self, rank: int, answer: Any) -> None:
        self._store.set(f"answer/{self.next - 1}/{rank}", zlib.compress(json.dumps(answer).encode()))
        self._store.append(f"answered/{self.next - 1}", f"{rank} ")

    def answers(self, world_size: int, patience: float) -> dict[int, Any]:
        """To the notice just read, which this rank has answered. It waits for as long as more keep coming."""
        number, ranks, deadline = self.next - 1, list[int](), clock.monotonic() + self.period + patience
        while len(ranks) < world_size and clock.monotonic() < deadline:
            clock.sleep(timing.ATTACH_TICK / 2)
            if len(now := sorted({*map(int, self._store.get(f"answered/{number}").split())})) > len(ranks):
                ranks, deadline = now, max(deadline, clock.monotonic() + patience)
        found = {}
        for start in range(0, len(ranks), _AT_ONCE):
            keys = {rank: f"answer/{number}/{rank}" for rank in ranks[start : start + _AT_ONCE]}
            for rank, value in zip(keys, self._store.multi_get([*keys.values()]), strict=True):
                found[rank] = json.loads(zlib.decompressobj().decompress(value, _LARGEST_ANSWER))
                self._store.delete_key(keys[rank])
        return found
