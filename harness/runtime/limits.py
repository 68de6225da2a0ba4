"""How many ranks this machine can take."""

import contextlib
import os
import resource
from pathlib import Path

import psutil

_SETTING = "MESH_HARNESS_MAX_RANKS"
_MEGABYTES_A_RANK = {"fork": 64, "spawn": 512}
_MOST = 128  # every gloo group connects each pair of its ranks
_DESCRIPTORS_WANTED = 8192
_CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")


def max_ranks(start_method: str = "fork") -> int:
    if setting := os.environ.get(_SETTING):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"{_SETTING} must be a whole number of at least 1, not {setting!r}")
        return int(setting)
    memory = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        memory = min(memory, int(_CONTAINER_MEMORY.read_text()))
    return max(2, min(_MOST, memory // (_MEGABYTES_A_RANK[start_method] << 20)))


def refuse_too_many(world_size: int, start_method: str) -> None:
    if world_size > (limit := max_ranks(start_method)):
        raise ValueError(
            f"a world of {world_size} ranks is past this machine's limit of {limit}. "
            f"Set {_SETTING}={world_size} to raise the limit, or try the size with harness.simulate."
        )


def allow_many_descriptors() -> None:
    """The supervisor holds five for each rank, and macOS allows 256 unless asked."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS_WANTED if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS_WANTED)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
