"""The folder under test, on the disk. It is ours only because it was empty."""

import contextlib
import fcntl
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from harness._util.wording import listed
from harness.crash import NoAnswer
from harness.crash.history import Data
from harness.crash.states import FOLDER, Kill, Link, States
from harness.files import shim

_CHUNK = 1 << 20
_ORDERED_LEVELS = 2


@contextlib.contextmanager
def borrowed(folder: Path) -> Iterator[bool]:
    """Gives whether it exists, and leaves it as it was."""
    with _locked(folder):
        existed = os.path.lexists(folder)
        if existed and not folder.is_dir():
            raise ValueError(f"--crash-test takes the folder that the job saves into, and {folder} is a file")
        if existed and (names := sorted(path.name for path in folder.iterdir())):
            raise ValueError(
                f"{folder} holds {listed(names, limit=3)}, and a crash test empties its folder for each "
                "restart. Nothing was touched. Have the job save into a new or empty folder, and name that."
            )
        try:
            yield existed
        finally:
            _empty(folder, existed)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    (locks := shim.cache()).mkdir(parents=True, exist_ok=True)
    with (locks / "crash-tests.lock").open("w") as file:
        try:  # one byte of the file stands for this folder
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(os.fsencode(folder)))
        except BlockingIOError:
            raise ValueError(f"another crash test is using {folder}") from None
        yield


def _empty(folder: Path, stays: bool) -> None:
    if folder.is_symlink() or folder.is_file():
        folder.unlink()
    for path in folder.iterdir() if folder.exists() else ():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    if stays:
        folder.mkdir(parents=True, exist_ok=True)
    elif folder.exists():
        folder.rmdir()


def build(states: States, kill: Kill) -> None:
    folder, entries = states.history.folder, list(states.walk(kill))
    _empty(folder, stays=bool(entries) and entries[0][1] == FOLDER)
    for name, entry, _ in entries:
        if isinstance(entry, Link):
            Path(name).symlink_to(entry.target)
        elif isinstance(entry, Data):
            with Path(name).open("wb") as file:
                _write(entry, file)
        else:
            Path(name).mkdir(exist_ok=True)
    _date(folder, [Path(name) for name, _, _ in sorted(entries, key=lambda entry: entry[2])])


def _write(data: Data, file: BinaryIO) -> None:
    if data.under:
        _write(data.under, file)
        file.seek(0)
    if data.version and data.version.source:
        with data.version.source.open("rb") as source:
            while chunk := source.read(min(_CHUNK, data.size - source.tell())):
                file.write(chunk)


def _date(folder: Path, oldest_first: list[Path]) -> None:
    """A job may resume from the newest by mtime, or by ctime, which only the kernel's coarse clock sets."""
    start, changed = time.time() - len(oldest_first) - 1, 0
    for seconds, path in enumerate(oldest_first):
        os.utime(path, (start + seconds,) * 2, follow_symlinks=False)
        while len(path.relative_to(folder).parts) <= _ORDERED_LEVELS and path.lstat().st_ctime_ns == changed:
            os.utime(path, (start + seconds,) * 2, follow_symlinks=False)
        changed = path.lstat().st_ctime_ns


def verify(states: States) -> None:
    """All the changes together must give what the run has left."""
    folder = states.history.folder
    left = {str(path) for path in (folder, *folder.rglob("*")) if os.path.lexists(path)}
    if unseen := sorted(left ^ states.tree(Kill(states.between_saves[-1])).keys()):
        raise NoAnswer(
            f"Something that we cannot watch, such as a static binary, changed {listed(unseen, limit=3)}."
        )
