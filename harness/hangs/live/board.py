"""Numbered notices in the job's own store, and the ranks' answers to them. All of it is JSON."""

import contextlib
import json
import select
import socket
import struct
import zlib
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch.distributed as dist

from harness._torch import c10d
from harness._util import clock, timing

_PREFIX = "mesh-harness/attach/"
_LARGEST_ANSWER, _AT_ONCE = 2**24, 64
# TCPStore's wire format, from TCPStoreBackend.hpp.
_VALIDATE, _MAGIC, _WAIT = 0, 0x3C85F7CE, 6


class _KeyWaiter:
    """Rings when a key is set, and sends nothing meanwhile.

    TCPStore's own `wait` cannot be broken off: it would log an error when the job ends, or abort the exit.
    """

    def __init__(self, host: str, port: int) -> None:
        self.socket = socket.create_connection((host, port), timing.STORE_ANSWER)
        self.socket.sendall(struct.pack("=BI", _VALIDATE, _MAGIC))
        self._poll, self._awaited = select.poll(), ""
        self._poll.register(self.socket, select.POLLIN)

    def is_set(self, key: str, seconds: float) -> bool:
        if key != self._awaited:
            self._awaited, name = key, f"/{key}".encode()
            self.socket.sendall(struct.pack("=BQQ", _WAIT, 1, len(name)) + name)
        if not self._poll.poll(seconds * 1000):
            return False
        if not self.socket.recv(1):
            raise ConnectionError("its connection was closed")
        return True


class Board:
    def __init__(self, store: Any) -> None:
        self._root = c10d.root_of(store)
        self._waiter: _KeyWaiter | None = None
        self.lost: OSError | None = None  # as it is when the rank that holds it comes to its end
        self.next = 0  # the first notice that this rank has not read
        if isinstance(self._root, dist.TCPStore):
            self._address = self._root.host, self._root.port
            self._root = None  # or this rank's server would outlive its group
            try:
                self._waiter = _KeyWaiter(*self._address)
            except OSError as error:
                self.lost = error

    @cached_property
    def _store(self) -> Any:
        """A connection of its own, because the job's may be stuck in a wait."""
        own = self._root or dist.TCPStore(*self._address, timeout=timedelta(seconds=timing.STORE_ANSWER))
        return dist.PrefixStore(_PREFIX.rstrip("/"), own)

    def close(self) -> None:
        if self._waiter:
            with contextlib.suppress(OSError):
                self._waiter.socket.shutdown(socket.SHUT_RDWR)
            self._waiter.socket.close()

    def read(self, seconds: float, is_stalled: bool) -> Any:
        """The next notice, if one comes so soon. Another kind of store is asked only at a stall."""
        key = f"notice/{self.next}"
        if self._waiter and not self.lost:
            try:
                is_there = self._waiter.is_set(_PREFIX + key, seconds)
            except OSError as error:
                self.lost, is_there = error, False
        elif not (is_there := is_stalled and not self.lost and self._store.check([key])):
            clock.sleep(seconds)
        if not is_there:
            return None
        self.next += 1
        return json.loads(self._store.get(key))

    def is_latest(self) -> bool:
        """Whether no notice follows the one just read. Those of earlier attempts are still there."""
        return not self._store.check([f"notice/{self.next}"])

    def post(self, notice: Any) -> bool:
        """False if another rank has been quicker. Either way it is the next to be read."""
        if self.lost:
            raise ConnectionError(f"the job's store is lost: {self.lost}")
        key, text = f"notice/{self.next}", json.dumps(notice)
        first = self._store.compare_set(key, "", text)
        self._store.set(key, first)  # without libuv, only this wakes those who wait
        return bool(first == text.encode())

    def answer(self, rank: int, answer: Any) -> None:
        self._store.set(f"answer/{self.next - 1}/{rank}", zlib.compress(json.dumps(answer).encode()))
        self._store.append(f"answered/{self.next - 1}", f"{rank} ")

    def answers(self, world_size: int, patience: float) -> dict[int, Any]:
        """To the notice just read, which this rank has answered. It waits for as long as more keep coming."""
        number, ranks, deadline = self.next - 1, list[int](), clock.monotonic() + patience
        while len(ranks) < world_size and clock.monotonic() < deadline:
            clock.sleep(timing.ATTACH_TICK / 2)
            if len(now := sorted({*map(int, self._store.get(f"answered/{number}").split())})) > len(ranks):
                ranks, deadline = now, clock.monotonic() + patience
        found = {}
        for start in range(0, len(ranks), _AT_ONCE):
            keys = {rank: f"answer/{number}/{rank}" for rank in ranks[start : start + _AT_ONCE]}
            for rank, value in zip(keys, self._store.multi_get([*keys.values()]), strict=True):
                found[rank] = json.loads(zlib.decompressobj().decompress(value, _LARGEST_ANSWER))
                self._store.delete_key(keys[rank])
        return found
