"""The states of the global random generators."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from harness.training.rank.shards import digest_bytes


def _numpy_state() -> tuple[Any, ...]:
    name, keys, *rest = np.random.get_state()
    return name, np.asarray(keys).tolist(), *rest


def _bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "torch": (
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda state: torch.set_rng_state(_bytes(state)),
    ),
    "CUDA": (
        lambda: torch.cuda.get_rng_state().numpy().tobytes(),
        lambda state: torch.cuda.set_rng_state(_bytes(state)),
    ),
    "Python": (random.getstate, random.setstate),
    "NumPy": (_numpy_state, np.random.set_state),
}


def generator_states() -> dict[str, Any]:
    """As values that can be compared."""
    return {
        name: get() for name, (get, _) in _GENERATORS.items() if name != "CUDA" or torch.cuda.is_initialized()
    }


def set_generators(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        _GENERATORS[name][1](state)


def generator_digests() -> dict[str, int]:
    return {name: digest_bytes(repr(state).encode()) for name, state in generator_states().items()}
