"""The emulated machines of one run: each one's name, variables, and copies of the node-local folders."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness._util.errors import BackendUnavailable
from harness._util.wording import in_units
from harness.files import shim
from harness.runtime.options import Options

LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0"
)
GPUS, NODE_FOLDER = "MESH_HARNESS_GPUS", "MESH_HARNESS_NODE_FOLDER"

_PREFIX = "mesh-harness-run-"  # the shim leaves such folders alone
_COPIES = ".mesh-harness-nodes"
_MOST_COPIED = 2**31
_LONGEST_FOLDER = 60  # a socket's path has room for about 100 bytes


class Tracing(NamedTuple):
    """What a crash test asks of a run."""

    log: Path  # a folder from `scratch_folder`, which outlasts the run
    kept: Path
    stop_after: int | None = None  # optimizer steps


def host_name(node: int) -> str:
    return f"node-{node}"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Only this user can enter it."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


class Nodes:
    def __init__(self, options: Options, gpus: int, folder: Path, tracing: Tracing | None) -> None:
        if (options.nodes > 1 or options.node_local) and (problem := shim.problem()):
            raise BackendUnavailable(f"emulated nodes cannot be had here: {problem}")
        self.folder, self.tracing = folder, tracing
        self.logs_files = bool(tracing or (options.file_races != "off" and not shim.problem()))
        self.log_folder = tracing.log if tracing else folder
        self._count, self._gpus = options.nodes, gpus
        self._local = [Path(each).expanduser().absolute() for each in options.node_local]
        for each in self._local:
            _fill_copies(each, self._count)

    def environment(self, node: int) -> dict[str, str]:
        """A variable that does not apply is empty, as this run may be inside another."""
        (own := self.folder / host_name(node)).mkdir(exist_ok=True)
        # By the name that was typed too, if that is a link.
        moves = [
            f"{name}\n{_copy_of(folder, node)}\n"
            for folder in self._local
            for name in {folder.resolve(), folder.parent.resolve() / folder.name}
        ]
        return LOOPBACK | {
            GPUS: str(self._gpus),
            NODE_FOLDER: str(own),
            shim.HOST: host_name(node) if self._count > 1 else "",
            shim.NODE_LOCAL: "".join(moves),
            shim.FILE_LOG: str(self.log_folder) if self.logs_files else "",
            shim.KEPT_FOLDER: str(self.tracing.kept) if self.tracing else "",
        }


def _copy_of(folder: Path, node: int) -> Path:
    """Inside the folder itself, so that removing that clears every node's."""
    return folder.resolve() / _COPIES / str(node) / "copy"


def _fill_copies(folder: Path, count: int) -> None:
    """Each copy gets what the user has put in the folder, or changed there, since the last run."""
    if (folder.exists() and not folder.is_dir()) or "\n" in str(folder):
        raise ValueError(f"{folder} cannot be node-local, as it is not a folder's name")
    is_the_users = folder.exists() and not (folder / _COPIES).exists()
    files = list(_files_in(folder))
    if (size := sum(found.st_size for _, found in files)) > _MOST_COPIED:
        raise ValueError(
            f"{folder} holds {in_units(size)}, and each node would get a copy. "
            f"A node-local folder may start with {in_units(_MOST_COPIED)}: name a folder inside it."
        )
    for node in range(count):
        copy = _copy_of(folder, node)
        stamp = copy.with_name("filled")
        since = stamp.stat().st_mtime_ns if stamp.exists() else 0
        (copy if is_the_users else copy.parent).mkdir(parents=True, exist_ok=True)
        for path, found in files:
            if found.st_ctime_ns >= since:
                _copy(path, copy / path.relative_to(folder))
        stamp.touch()


def _files_in(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != _COPIES and not name.startswith(_PREFIX)]
        for path in (Path(parent, name) for name in (*folders, *names)):
            if path.is_symlink() or path.is_file() or path.is_dir():
                yield path, path.lstat()


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink():
        target.mkdir(exist_ok=True)
    else:
        target.unlink(missing_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)
