"""The log of a run: what its processes did to files, and whom they waited for, in the order that it happened.

| Kind | `number` | `path`, `other` |
|---|---|---|
| check, native check | a `Found` | |
| read, list | | what was opened |
| create, truncate, update, reopen | 1 with O_EXCL, or no O_CREAT | a file; "appends", "updates" or "" |
| write, write in place | the size afterwards | |
| mkdir, mkdir again, remove, failed, sync, lock, unlock | | |
| rename, link, symlink | 1 if it replaced something | the new name, and its source |
| kept | | a file, and the copy of what it held |
| born, rank | the parent's id; the rank | a rank's job |
| give, take, device give, device take | a position, or 0 | a channel, and how many give to it |
| join, step, imports torch | | |
"""

import ctypes
import os
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

_FIELDS = 7
_AT_ONCE = 1 << 22
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE, with FALLOC_FL_KEEP_SIZE


class Found(IntEnum):
    NOTHING = 0
    FILE = 1
    FOLDER = 2


class Event(NamedTuple):
    serial: int  # its place in the log, from 1
    kind: str
    pid: int
    background: bool = False  # not on the process's main thread
    number: int = 0
    path: str = ""
    other: str = ""
    stack: str = ""  # as faulthandler writes it


class Log:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "log"
        self._path.touch()
        self._offset = self._serial = self._freed = 0

    def read(self) -> Iterator[Event]:
        """What has come since the last time."""
        while self._path.stat().st_size > self._offset:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                fields = file.read(_AT_ONCE).split(b"\0")[:-1]
            if not (whole := fields[: len(fields) - len(fields) % _FIELDS]):
                return
            self._offset += sum(map(len, whole)) + len(whole)
            for start in range(0, len(whole), _FIELDS):
                kind, pid, background, number, *texts = map(os.fsdecode, whole[start : start + _FIELDS])
                self._serial += 1
                yield Event(self._serial, kind, int(pid), background == "1", int(number), *texts)

    def free(self) -> None:
        """Give back the disk space of what has been read, so that a long run does not fill it."""
        if self._offset - self._freed > _AT_ONCE:
            self._freed = self._offset
            with self._path.open("r+b") as file:
                ctypes.CDLL(None).fallocate(file.fileno(), _PUNCH_HOLE, *map(ctypes.c_long, (0, self._freed)))
