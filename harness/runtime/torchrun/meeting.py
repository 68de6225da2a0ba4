"""How one attempt's ranks find each other in a store that may hold the keys of earlier attempts.

torchrun's count of restarts cannot tell the attempts apart, because each node keeps its own.
"""

import math
import uuid
from datetime import timedelta
from typing import Any

from harness._util import clock, timing

_PINGS, _A_DAY = 5, 86_400


def meet(store: Any, rank: int, size: int, seconds: float) -> str:
    """A name that only this attempt has. Each rank's clock is set by rank 0's on the way."""
    token, deadline = uuid.uuid4().hex, clock.monotonic() + seconds
    if rank == 0:
        _answer(store, token, size, deadline)
        return token
    best = math.inf, 0.0  # the shortest round trip, and the difference of the clocks that it showed
    for ping in range(_PINGS):
        sent = clock.now()
        store.set(f"hello/{rank}", key := f"{token}/{ping}")
        store.wait([key], timedelta(seconds=min(seconds, _A_DAY)))
        name, time = store.get(key).decode().split()
        received = clock.now()
        best = min(best, (received - sent, float(time) - (sent + received) / 2))
    if abs(best[1]) > best[0]:
        clock.shift(best[1])
    store.set(f"{name}/{rank}", "")
    return str(name)


def _answer(store: Any, name: str, size: int, deadline: float) -> None:
    awaited, answered = set(range(1, size)), set()
    while awaited := {rank for rank in awaited if not store.check([f"{name}/{rank}"])}:
        if clock.monotonic() > deadline:
            return  # the first gather names them
        for hello in [f"hello/{rank}" for rank in awaited]:
            if store.check([hello]) and (key := store.get(hello).decode()) not in answered:
                answered.add(key)
                store.set(key, f"{name} {clock.now()}")
        clock.sleep(timing.QUICK_POLL)
