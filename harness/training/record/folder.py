"""A record on disk: `record.json`, which lists a safetensors file for each step, optimizer and rank."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from harness._util.wording import counted
from harness.training import MOST_STEPS, Request
from harness.training.snapshot import LeftOut, Wrote

FORMAT, VERSION = "mesh-harness record", 2
MANIFEST = "record.json"
STEP_FILE = re.compile(r"step-(\d+)\.optimizer-(\d+)\.rank-(\d+)\.safetensors")

_UNFINISHED_MANIFEST = f"{MANIFEST}.new"
_LARGEST_MANIFEST = 2**28


def file_name(step: int, optimizer: int, rank: int) -> str:
    return f"step-{step:04}.optimizer-{optimizer}.rank-{rank}.safetensors"


def entry(key: tuple[str, str]) -> str:
    """A tensor's name in a file."""
    return "/".join(key)


def size_of(path: Path) -> int:
    with os.scandir(path) as files:
        return sum(file.stat().st_size for file in files if STEP_FILE.fullmatch(file.name))


def read_manifest(path: Path) -> dict[str, Any] | None:
    """None if the folder has none of ours."""
    try:
        with (path / MANIFEST).open("rb") as file:
            manifest = json.loads(file.read(_LARGEST_MANIFEST))
    except (OSError, ValueError, RecursionError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.get("format") == FORMAT else None


def checksum_of(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({**manifest, "checksum": None}, sort_keys=True).encode())


def _refuse_foreign(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise ValueError(f"{path} is a file, so a record cannot be written there. Name a new folder.")
    names = sorted(each.name for each in path.iterdir() if each.name != _UNFINISHED_MANIFEST)
    foreign = [name for name in names if name != MANIFEST and not STEP_FILE.fullmatch(name)]
    if foreign or (names and read_manifest(path) is None):
        raise ValueError(
            f"{path} is not a record, as it holds {(foreign or names)[0]!r}, so it will not be replaced. "
            "Name a new or empty folder."
        )


def claim(path: Path) -> None:
    """Leave an empty record that says that it is unfinished."""
    try:
        _refuse_foreign(path)
        path.mkdir(parents=True, exist_ok=True)
        _write_manifest(path, {"finished": False})
        for file in path.iterdir():
            if STEP_FILE.fullmatch(file.name):
                file.unlink()
    except OSError as error:
        raise ValueError(f"A record cannot be written in {path}: {error.strerror}.") from None


def _write_manifest(path: Path, facts: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **facts}
    (path / _UNFINISHED_MANIFEST).write_text(
        json.dumps(manifest | {"checksum": checksum_of(manifest)}, indent=1)
    )
    (path / _UNFINISHED_MANIFEST).replace(path / MANIFEST)


class Keeper:
    """The supervisor's side: it hears what the ranks have written, and seals the record."""

    def __init__(self, request: Request, world_size: int, backend: str) -> None:
        self._request, self._facts = request, {"ranks": world_size, "backend": backend}
        self._files: list[Wrote] = []
        self._stops: list[LeftOut] = []

    def add(self, note: Wrote | LeftOut) -> None:
        if isinstance(note, Wrote):
            self._files.append(note)
        else:
            self._stops.append(note)

    def finish(self) -> str:
        path, total = self._request.path, 0
        for file in sorted(self._files):  # ranks that write at once can pass the limit between them
            if (total := total + file.size) > self._request.size:
                self._stops.append(LeftOut(file.step, self._request.size_limit))
        stop = min(self._stops, key=lambda each: each.step, default=LeftOut(MOST_STEPS + 1, None))
        kept = [file for file in sorted(self._files) if file.step < stop.step]
        for file in set(self._files).difference(kept):
            (path / file.file).unlink(missing_ok=True)
        files = {file.file: {"size": file.size, "checksum": file.checksum} for file in kept}
        steps = kept[-1].step if kept else 0
        is_whole_run = not stop.limit and steps != self._request.steps
        _write_manifest(
            path,
            {"finished": True, **self._facts, "whole_run": is_whole_run, "limit": stop.limit, "files": files},
        )
        cut = f" Later steps are left out: a record is limited to {stop.limit}." if stop.limit else ""
        return f"{counted(steps, 'step')} in {str(path).removeprefix(f'{Path.cwd()}{os.sep}')}.{cut}"
