"""Messages between torchrun's processes, through the store that torchrun already gives them."""

import os
import pickle
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from harness._util import clock, timing
from harness.runtime.messages import StateRequest


class Mailbox:
    """Numbered letters in named boxes. Each thread needs its own, as a store call blocks its client."""

    def __init__(self, prefix: str) -> None:
        client = dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            timeout=timedelta(seconds=timing.STORE_ANSWER),
        )
        self.store = dist.PrefixStore(prefix, client)
        self._written: Counter[str] = Counter()
        self._read: Counter[str] = Counter()

    def write(self, box: str, letter: object) -> None:
        self._written[box] += 1
        self.pin(f"{box}/{self._written[box]}", letter)

    def read(self, box: str, sole_reader: bool = False) -> list[Any]:
        letters = []
        while self.store.check([key := f"{box}/{self._read[box] + 1}"]):
            self._read[box] += 1
            letters.append(pickle.loads(self.store.get(key)))
            if sole_reader:
                self.store.delete_key(key)
        return letters

    def pin(self, key: str, value: object) -> None:
        data = pickle.dumps(value)
        self.store.set(key, data)  # type: ignore[arg-type]

    def collect(self, keys: list[str], seconds: float) -> dict[int, Any]:
        """The pinned values, by position, once all are there or the time is up."""
        deadline, pause = clock.monotonic() + seconds, 0.001
        while not self.store.check(keys) and clock.monotonic() < deadline:
            clock.sleep(pause := min(pause * 1.5, 0.05))
        return {
            position: pickle.loads(self.store.get(key))
            for position, key in enumerate(keys)
            if self.store.check([key])
        }


class RemoteRanks:
    """The supervisor's view of one round, on rank 0."""

    def __init__(self, mail: Mailbox, name: str, world_size: int) -> None:
        self._mail, self._name = mail, name
        self._heard = dict.fromkeys(range(world_size), clock.monotonic())
        self._released: set[int] = set()

    def poll(self, seconds: float) -> list[tuple[int, Any]]:
        events = []
        for rank in self._heard:
            for batch in self._mail.read(f"{self._name}/from/{rank}", sole_reader=True):
                self._heard[rank] = clock.monotonic()
                events += [(rank, message) for message in batch]
        if not events:
            clock.sleep(min(seconds, 0.005))
        return events

    def order(self, letter: object) -> None:
        self._mail.write(f"{self._name}/orders", letter)

    def ask(self, request: StateRequest) -> None:
        self.order(request)

    def release(self, ranks: Iterable[int]) -> None:
        if new := set(ranks) - self._released:
            self._released |= new
            self.order(frozenset(new))

    def stacks(self, ranks: Iterable[int]) -> dict[int, list[str]]:
        return {}  # no signal reaches another node

    def lost(self) -> list[int]:
        """The ranks whose heartbeat does not come in time."""
        start = clock.monotonic()
        while (
            silent := [rank for rank, heard in self._heard.items() if heard < start + timing.HEARTBEAT]
        ) and (clock.monotonic() < start + timing.LOST_AFTER):
            self.poll(timing.QUICK_POLL)
        return silent
