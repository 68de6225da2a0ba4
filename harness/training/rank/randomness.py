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


def rng_states(on_gpu: bool = True) -> dict[str, Any]:
    """As values that can be compared."""
    on_gpu = on_gpu and torch.cuda.is_initialized()
    return {name: get() for name, (get, _) in _GENERATORS.items() if name != "CUDA" or on_gpu}


def set_rng_states(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        _GENERATORS[name][1](state)


def rng_digests(on_gpu: bool = True) -> dict[str, int]:
    return {name: digest_bytes(repr(state).encode()) for name, state in rng_states(on_gpu).items()}
