"""Seeded delays before collectives, to shake out timing races."""

import random
from collections import Counter

from harness import clock
from harness.intercept import chain

# Far apart next to the operating system's noise, so that a seed gives the same order again.
_DELAYS = (0.0, 0.0, 0.0, 0.05, 0.1, 0.3)
_ALWAYS_DRAWN = 8


def delay(seed: int, rank: int, group: str, position: int) -> float:
    """Later calls are delayed ever more rarely, so a long test grows by seconds and not by a factor."""
    draw = random.Random(f"{seed} {rank} {group} {position}")
    return draw.choice(_DELAYS) if draw.random() < _ALWAYS_DRAWN / position else 0.0


class Delays(chain.Interceptor):
    order = chain.Order.DELAY

    def __init__(self, seed: int, rank: int) -> None:
        self._seed, self._rank = seed, rank
        self._positions: Counter[str] = Counter()  # by group, so that threads do not shift each other

    def call(self, use: chain.Use, arguments: object) -> None:
        self._positions[use.group.key] += 1
        clock.sleep(delay(self._seed, self._rank, use.group.key, self._positions[use.group.key]))
