"""Reads a folder of Flight Recorder's dumps, one file for each rank."""

import contextlib
import gc
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.hangs.dumps.flight_recorder import MOST_RANKS
from harness.hangs.dumps.history import History
from harness.hangs.dumps.readers import read_all

_NAME = re.compile(r"(?!\.).*?(\d+)(\.(json|pkl|pickle))?", re.DOTALL)


@dataclass
class Dumps:
    histories: dict[int, History] = field(default_factory=dict)
    unreadable: dict[int, str] = field(default_factory=dict)  # why, by rank
    emulated: bool = False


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
    ranked = [(rank, file) for rank, _, file in files if rank < MOST_RANKS]
    dumps, sources = Dumps(), dict[int, Path]()
    for reading, (rank, file) in zip(read_all(ranked), progress(ranked), strict=True):
        if rank in sources and sources[rank].stem == file.stem:
            continue
        if isinstance(reading, str):
            dumps.unreadable[rank] = f"{file.name!r} cannot be read: {reading}"
            continue
        if rank in sources:
            raise ValueError(
                f"{sources[rank].name!r} and {file.name!r} are both dumps of rank {rank}. "
                "Keep one set of dumps in a folder."
            )
        dumps.histories[rank], sources[rank] = reading[0], file
        dumps.emulated |= reading[1]
    dumps.unreadable = {rank: why for rank, why in dumps.unreadable.items() if rank not in sources}
    if not sources:
        why = next(iter(dumps.unreadable.values()), "no file's name ends in a rank's number")
        raise ValueError(f"{folder} has no dump of Flight Recorder: {why}.")
    return dumps
