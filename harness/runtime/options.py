"""The settings of one run. Each field is a keyword of `run` and the marker, a flag and an ini setting."""

import dataclasses
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict

from harness._util import places
from harness.emulation.models import MODELS
from harness.runtime import backends
from harness.training import MOST_STEPS, Request
from harness.training.rules import RULES


class Kind(NamedTuple):
    """What a value may be, and how it is typed."""

    parse: Callable[[str], Any] = str
    metavar: str = ""
    wanted: str = ""
    accepts: Callable[[Any], bool] = lambda value: True
    per_run: str | None = None  # under pytest it names a folder, and each run gets a name of this ending
    adds_up: bool = False  # it can be repeated, and a keyword adds to the flags and the ini file


def _whole(metavar: str, least: int) -> Kind:
    return Kind(int, metavar, f"a whole number of at least {least}", lambda n: _is_a(n, int) and n >= least)


def _one_of(*choices: str) -> Kind:
    return Kind(str, "|".join(choices), f"one of {', '.join(choices)}", lambda value: value in choices)


def _bytes_in(size: Any) -> Any:
    """GB is 10**9 and GiB is 2**30. What is no size is left for the check to refuse."""
    found = (
        re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?)b|b)?", size.strip().lower())
        if isinstance(size, str)
        else None
    )
    if not found:
        return int(size) if isinstance(size, float) and size.is_integer() else size
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _is_a(value: object, kind: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


SWITCH, WORDS = Kind(bool), Kind(str, "NAME", adds_up=True)
_PLACES = Kind(str, "FILE[:LINE]", accepts=lambda given: all(map(places.parse, given)), adds_up=True)
FOLDERS = Kind(str, "FOLDER", adds_up=True)
_SIZE = Kind(
    _bytes_in,
    "SIZE",
    'a number of bytes above 0, or a size such as "80GB" or "512MiB"',
    lambda n: _is_a(n, int) and n > 0,
)
_MODEL = _one_of(*MODELS)._replace(metavar="NAME")
_RANKS = Kind(str, "0,127", "ranks such as 0,127", lambda text: bool(re.fullmatch(r"\d+(,\d+)*", str(text))))
_JSON_FILE = Kind(metavar="FILE", per_run=".json")
_FOLDER = Kind(str, "FOLDER", "a folder's path", lambda path: isinstance(path, str | os.PathLike), per_run="")
_STEPS = Kind(int, "N", f"from 1 to {MOST_STEPS}", lambda n: _is_a(n, int) and 1 <= n <= MOST_STEPS)
_SECONDS = Kind(float, "SECONDS", "a number of seconds above 0", lambda n: _is_a(n, int | float) and n > 0)


class Option(NamedTuple):
    name: str
    default: Any
    kind: Kind
    help: str
    flag: str  # without its prefix, which is -- or --ranks-
    replayed: bool  # it can change the outcome, so `Again:` carries it


class _About(NamedTuple):
    default: Any
    kind: Kind
    help: str
    flag: str = ""
    replayed: bool = True


_Path = str | os.PathLike[str] | None
_Words = str | Iterable[str] | None


class Settings(TypedDict, total=False):
    """Each option, written once. A type checker reads its keyword here, and all else is derived."""

    world_size: Annotated[int, _About(2, _whole("N", 1), "How many ranks.")]
    nodes: Annotated[int, _About(1, _whole("M", 1), "How many emulated machines the ranks are on.")]
    node_local: Annotated[
        _Words | os.PathLike[str], _About((), FOLDERS, "Give each node its own copy of this folder.")
    ]
    timeout: Annotated[float, _About(120.0, _SECONDS, "The deadline, after which the run is a RunTimeout.")]
    backend: Annotated[
        str,
        _About("auto", _one_of("auto", *backends.NAMES), "auto is NCCL if there are enough GPUs, else gloo."),
    ]
    lazy_groups: Annotated[
        bool, _About(False, SWITCH, "Make gloo block at a group's first use, as NCCL does.")
    ]
    watch: Annotated[bool, _About(True, SWITCH, "Look for deadlocks and mismatches.")]
    schedule: Annotated[
        int | None, _About(None, _whole("SEED", 0), "Delay the collectives by this seed's schedule.")
    ]
    trace: Annotated[_Path, _About(None, _JSON_FILE, "Write a Chrome trace.", replayed=False)]
    preload: Annotated[_Words, _About((), WORDS, "Import this module once, before the ranks fork.")]
    device_id: Annotated[
        bool, _About(False, SWITCH, "Bind the default group to its GPU, to make groups eagerly.")
    ]
    share_gpu: Annotated[
        bool, _About(False, SWITCH, "Experimental: let ranks share GPUs when there are too few.")
    ]
    gpu_memory: Annotated[
        int | float | str | None, _About(None, _SIZE, "The most that a rank may allocate on a GPU.")
    ]
    gpu_model: Annotated[
        str | None, _About(None, _MODEL, "The card that emulated GPUs pose as, such as H100 or A100-40GB.")
    ]
    shapes_only: Annotated[
        bool, _About(False, SWITCH, "Give large tensors shapes and no data, to see whether the job fits.")
    ]
    only_ranks: Annotated[
        str | Iterable[int] | None,
        _About(None, _RANKS, "On shapes alone, run only these ranks, and take the others to do as they do."),
    ]
    memory_snapshot: Annotated[
        _Path, _About(None, _FOLDER, "Write each rank's memory here, for torch's viewer.", replayed=False)
    ]
    stream_races: Annotated[
        str, _About("error", _one_of("error", "warn", "off"), "What a race on emulated GPUs is.")
    ]
    file_races: Annotated[
        str, _About("error", _one_of("error", "warn", "off"), "What a race between ranks on a file is.")
    ]
    ignore_race: Annotated[_Words, _About((), _PLACES, "Accept the races that have a side at this place.")]
    audit: Annotated[bool, _About(False, SWITCH, "Check each optimizer step for silent training faults.")]
    audit_skip: Annotated[_Words, _About((), WORDS, "Switch this rule of the audit off.")]
    record: Annotated[
        _Path,
        _About(None, _FOLDER, "Keep each optimizer step in this folder, to compare runs.", replayed=False),
    ]
    record_steps: Annotated[
        int | None, _About(None, _STEPS, "Record only the first N steps.", replayed=False)
    ]
    record_size: Annotated[
        int | float | str, _About(2 * 10**9, _SIZE, "The most bytes that a record may hold.", replayed=False)
    ]
    debug_rank: Annotated[
        int | None,
        _About(
            None, _whole("RANK", 0), "Give this rank the terminal, with no deadline.", "pdb", replayed=False
        ),
    ]
    start_method: Annotated[
        str,
        _About(
            "fork" if sys.platform == "linux" else "spawn", _one_of("fork", "spawn"), "How the ranks start."
        ),
    ]


def _declared() -> Iterator[Option]:
    for name, annotation in Settings.__annotations__.items():
        default, kind, help, flag, replayed = annotation.__metadata__[0]
        flag = flag or ("no-" if default is True else "") + name.replace("_", "-")
        yield Option(name, default, kind, help, flag, replayed)


OPTIONS = tuple(_declared())
FLAGGED = OPTIONS[1:]  # a test or a command has its own way to give the world size
_Fields: Any = dataclasses.make_dataclass(
    "_Fields", [(option.name, Any, option.default) for option in OPTIONS], frozen=True, kw_only=True
)


@dataclasses.dataclass(frozen=True)
class Options(_Fields):  # type: ignore[misc]
    """The checked value of each setting."""

    def __post_init__(self) -> None:
        for option in OPTIONS:
            if (value := getattr(self, option.name)) is not None and not option.kind.accepts(value):
                raise ValueError(f"{option.name} must be {option.kind.wanted}, not {value!r}")
        if unknown := [rule for rule in self.audit_skip if rule not in RULES]:
            raise ValueError(f"the audit has no rule {unknown[0]!r}; the rules are {', '.join(RULES)}")
        if self.audit and RULES.keys() <= set(self.audit_skip):
            raise ValueError("audit_skip names every rule, so the audit would check nothing")
        if self.shapes_only and (self.audit or self.record):
            raise ValueError("the audit and a record need values, and shapes_only has none")
        if self.trace and not self.watch:
            raise ValueError("a trace is written from the watch's records, so it needs watch=True")

    def but(self, **given: Any) -> "Options":
        """These options with some changed. None changes nothing."""
        known = {option.name: option.kind for option in OPTIONS}
        if unknown := sorted(given.keys() - known.keys()):
            raise TypeError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(known)}")
        changes = {name: value for name, value in given.items() if value is not None}
        if changes.get("backend") == "gloo" and "gpu_memory" in changes:
            raise ValueError('gpu_memory needs GPUs: use backend="emulated"')
        for name, value in changes.items():
            if known[name] is _SIZE:
                changes[name] = _bytes_in(value)
            if known[name] is _RANKS and isinstance(value, Iterable) and not isinstance(value, str):
                changes[name] = ",".join(map(str, value))
            if known[name].adds_up:
                words = [value] if isinstance(value, str | os.PathLike) else value
                changes[name] = (*getattr(self, name), *map(str, words))
        return dataclasses.replace(self, **changes)

    def for_a_run(self) -> "Options":
        """Once the world's size is known."""
        if self.only_ranks is None:
            return self
        if not self.shapes_only:
            raise ValueError("only_ranks makes up what the other ranks send, so it needs shapes_only")
        if max(self.present) >= self.world_size:
            raise ValueError(f"there is no rank {max(self.present)} in a world of {self.world_size}")
        return self.but(watch=False, file_races="off")

    @property
    def present(self) -> list[int]:
        """The ranks that run."""
        if self.only_ranks is None:
            return list(range(self.world_size))
        return sorted({int(rank) for rank in str(self.only_ranks).split(",")})

    @property
    def absent(self) -> set[int]:
        return set(range(self.world_size)) - set(self.present) if self.world_size > 1 else set()

    @property
    def recording(self) -> Request | None:
        return (
            Request(Path(self.record).absolute(), self.record_steps, self.record_size)
            if self.record
            else None
        )

    @property
    def deadline(self) -> float:
        """Seconds from the start."""
        return float(self.timeout) if self.debug_rank is None else math.inf
