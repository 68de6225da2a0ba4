"""Reads a folder of Flight Recorder's dumps, one file for each rank. No file can run code."""

import contextlib
import gc
import io
import json
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.hangs.dumps.flight_recorder import MOST_RANKS, history_of
from harness.hangs.dumps.history import History

LARGEST_FILE = 256 * 10**6
_NAME = re.compile(r"(?!\.).*?(\d+)(\.(json|pkl|pickle))?", re.DOTALL)


@dataclass
class Dumps:
    histories: dict[int, History] = field(default_factory=dict)
    unreadable: dict[int, str] = field(default_factory=dict)  # why, by rank
    emulated: bool = False


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names the code {f'{module}.{name}'!r}, which no dump does")


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Each would walk every history so far, which makes the time quadratic in the ranks."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(100_000, middle, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@_without_full_collections()
def read_folder(folder: Path, progress: Callable[[list[Any]], Iterable[Any]] = iter) -> Dumps:
    """Raises ValueError if there is nothing to read, or if it is not clear which file is a rank's."""
    found = [(file, _NAME.fullmatch(file.name)) for file in folder.iterdir() if file.is_file()]
    # Of a pair that differ only in format, the pickle has the stacks.
    files = sorted((int(name[1]), file.suffix == ".json", file) for file, name in found if name)
    dumps, sources = Dumps(), dict[int, Path]()
    for rank, _, file in progress([each for each in files if each[0] < MOST_RANKS]):
        if rank in sources and sources[rank].stem == file.stem:
            continue
        try:
            dump = _load(file)
            history = history_of(dump, rank)
        except Exception as error:  # unpickling and a strange layout can raise nearly anything
            dumps.unreadable[rank] = f"{file.name!r} cannot be read: {_why(error)}"
            continue
        if rank in sources:
            raise ValueError(
                f"{sources[rank].name!r} and {file.name!r} are both dumps of rank {rank}. "
                "Keep one set of dumps in a folder."
            )
        dumps.histories[rank], sources[rank] = history, file
        dumps.emulated |= dump.get("comm_lib_version") == "emulated"
    dumps.unreadable = {rank: why for rank, why in dumps.unreadable.items() if rank not in sources}
    if not sources:
        why = next(iter(dumps.unreadable.values()), "no file's name ends in a rank's number")
        raise ValueError(f"{folder} has no dump of Flight Recorder: {why}.")
    return dumps


def _load(file: Path) -> Any:
    if file.stat().st_size > LARGEST_FILE:
        raise ValueError(f"it is larger than the limit of {LARGEST_FILE // 10**6} MB")
    data = file.read_bytes()
    return _PlainData(io.BytesIO(data)).load() if data.startswith(pickle.PROTO) else json.loads(data)


def _why(error: Exception) -> str:
    if isinstance(error, EOFError | json.JSONDecodeError) or "truncated" in str(error):
        return "it is truncated, or is no dump"
    if isinstance(error, pickle.UnpicklingError | OSError | ValueError):
        return ascii(str(error))[1:-1][:200]
    return f"it is not laid out as a dump is ({ascii(error)[:100]})"
