"""The settings of one run, and the surroundings that a test session gives to every run in it."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

BACKENDS = ("auto", "gloo", "nccl")
START_METHODS = ("fork", "spawn")


@dataclass(frozen=True)
class Options:
    """See `harness.run` for what each means."""

    world_size: int = 2
    timeout: float = 120.0
    lazy_groups: bool = False
    watch: bool = True
    schedule: int | None = None
    trace: str | os.PathLike[str] | None = None
    preload: tuple[str, ...] = ()
    backend: str = "auto"
    device_id: bool = False
    share_gpu: bool = False
    debug_rank: int | None = None
    start_method: str = "fork" if sys.platform == "linux" else "spawn"

    def __post_init__(self) -> None:
        if not _is_int(self.world_size) or self.world_size < 1:
            raise ValueError(f"world_size must be a whole number of at least 1, not {self.world_size!r}")
        if not (_is_int(self.timeout) or isinstance(self.timeout, float)) or not 0 < self.timeout <= math.inf:
            raise ValueError(f"timeout must be a number of seconds above 0, not {self.timeout!r}")
        for name, choices in ("backend", BACKENDS), ("start_method", START_METHODS):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in "schedule", "debug_rank":
            if (value := getattr(self, name)) is not None and (not _is_int(value) or value < 0):
                raise ValueError(f"{name} must be a whole number of at least 0, not {value!r}")
        if self.trace and not self.watch:
            raise ValueError("a trace is written from the watch's records, so it needs watch=True")

    def but(self, **given: Any) -> "Options":
        """These options with some changed. None changes nothing, and modules to preload add up."""
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(given.keys() - set(known)):
            raise TypeError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(known)}")
        changes = {name: value for name, value in given.items() if value is not None}
        extra = changes.get("preload", ())
        changes["preload"] = (*self.preload, *([extra] if isinstance(extra, str) else extra))
        return dataclasses.replace(self, **changes)


def _is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass
class Surroundings:
    """The pytest plugin replaces these for the length of a test."""

    defaults: Callable[[], Options] = Options
    announce: Callable[[str], None] = _print_to_stderr  # news that must not wait for the run's end
    placed: Callable[[str], None] = lambda backend: None  # told where each run goes
    reported: Callable[[str], None] = lambda report: None  # told each of the harness's verdicts
    in_place: Callable[[Callable[[], Any], Options], list[Any]] | None = None  # under torchrun


surroundings = Surroundings()
