"""Seeded delays around collectives, to shake out timing races."""

import random
import threading
from collections import Counter

from harness._util import clock, timing
from harness.intercept import chain

# Far apart next to the operating system's noise, so that a seed gives the same order again.
_ALWAYS_DRAWN = 8


def delay(seed: int, rank: int, group: str, position: int, moment: str = "", weight: int = 1) -> float:
    """Later calls are delayed ever more rarely, so a long test grows by seconds and not by a factor."""
    draw = random.Random(f"{seed} {rank} {group} {position}{moment}")
    return draw.choice(timing.SCHEDULE_DELAYS) if draw.random() < _ALWAYS_DRAWN * weight / position else 0.0


class Delays(chain.Interceptor):
    """Before a call, and after a wait for one, as when one rank leaves a barrier late."""

    order = chain.Order.DELAY

    def __init__(self, seed: int, rank: int) -> None:
        self._seed, self._rank = seed, rank
        self._positions: Counter[str] = Counter()  # by group, so that threads do not shift each other
        self._latest = threading.local()

    def call(self, use: chain.Use, arguments: object) -> chain.After:
        self._positions[use.group.key] += 1
        place = self._seed, self._rank, use.group.key, self._positions[use.group.key]
        clock.sleep(delay(*place))
        # Barriers are rare, and what follows one is where ranks lean on each other's files.
        self._latest.delay = delay(
            *place, moment="after", weight=8 if use.signature.op.endswith("barrier") else 1
        )
        return None

    def wait(self, work: object, timeout: object) -> chain.After:
        return lambda _: clock.sleep(vars(self._latest).pop("delay", 0))
