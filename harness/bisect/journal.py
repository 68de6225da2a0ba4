"""A search's logs and finished steps on disk, from which an interrupted search resumes."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from harness.bisect.model import BisectError, Outcome, Step

_LARGEST_HASHED = 4 * 2**20


def default_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mesh-harness", "bisect")


def digest(file: Path) -> str | None:
    """Stands for a file's content. None if it is not a file that can be read."""
    try:
        if not file.is_file():
            return None
        status = file.stat()
        if status.st_size > _LARGEST_HASHED:
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError:
        return None


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / "unfinished.json"
        self._steps: dict[str, Step] = {}
        self._inputs: dict[str, str] = {}

    def resume(self) -> list[str]:
        """Take up an earlier search's steps, unless the probe's files have changed. Returns those files."""
        try:
            saved = json.loads(self._file.read_text())
            steps = [Step(**step | {"outcome": Outcome(**step["outcome"])}) for step in saved["steps"]]
            self._inputs = dict(saved["inputs"])
        except (OSError, ValueError, KeyError, TypeError):
            return []
        if changed := self.changed_inputs():
            self._inputs = {}
        else:
            self._steps = {step.revision: replace(step, resumed=True) for step in steps}
        return changed

    def changed_inputs(self) -> list[str]:
        return [file for file, known in self._inputs.items() if digest(Path(file)) != known]

    def get(self, revision: str) -> Step | None:
        return self._steps.get(revision)

    def add(self, step: Step, inputs: Iterable[Path]) -> None:
        self._steps[step.revision] = step
        for file in inputs:
            if str(file) not in self._inputs and (content := digest(file)):
                self._inputs[str(file)] = content
        draft = self._file.with_suffix(".tmp")
        draft.write_text(
            json.dumps({"inputs": self._inputs, "steps": list(map(asdict, self._steps.values()))})
        )
        draft.replace(self._file)

    def finish(self) -> None:
        """Keep only the logs. Whoever runs a finished search again wants it run, not recited."""
        self._file.unlink(missing_ok=True)


@contextmanager
def open_journal(home: Path, identity: object) -> Iterator[Journal]:
    """The journal of the search that `identity` describes, held against a second copy of that search."""
    name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    folder = home.absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise BisectError(
            f"Cannot keep logs in {home}: {error.strerror}. Choose a folder with --logs."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BisectError(f"The same search is already running. Its logs are in {folder}.") from error
        yield Journal(folder)
