"""Finds live objects by their class."""

import gc
from collections.abc import Iterator
from itertools import chain, compress, repeat, starmap
from typing import Any, TypeVar

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """Three lazy steps run in one call into C, so that no thread runs while every object is held.

    A tensor that another thread freed meanwhile would make torch 2.7 warn of live references.
    """
    everything: list[Any] = []
    hold: Iterator[T] = filter(None, map(everything.extend, starmap(gc.get_objects, [()])))
    pick = compress(everything, map(type.__subclasscheck__, repeat(kind), map(type, everything)))
    let_go: Iterator[T] = filter(None, map(list.clear, [everything]))
    return list(chain(hold, pick, let_go))
