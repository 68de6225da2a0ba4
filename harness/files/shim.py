"""Builds the library that is preloaded into a run's processes, and speaks to it from inside one."""

import ctypes
import faulthandler
import functools
import hashlib
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).with_name("native")
FLAGS = ["-O2", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"]

# The variables that it reads.
FILE_LOG = "MESH_HARNESS_FILE_LOG"
KEPT_FOLDER = "MESH_HARNESS_KEPT_FOLDER"
HOST = "MESH_HARNESS_HOST"
NODE_LOCAL = "MESH_HARNESS_NODE_LOCAL"
PYTHONPATH = "MESH_HARNESS_PYTHONPATH"


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mesh-harness" / "files"


def _library() -> Path:
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    digest = hashlib.sha256(repr([sources, FLAGS, platform.machine(), platform.libc_ver()]).encode())
    return cache() / f"{digest.hexdigest()[:16]}.so"


@functools.cache
def _built() -> Path | str:
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return "it needs Linux with glibc"
    library = _library()
    if re.search("[ :]", str(library)):
        return f"LD_PRELOAD cannot name {library.parent}; XDG_CACHE_HOME moves it"
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                compiler, made = shlex.split(os.environ.get("CC", "cc")), Path(folder, library.name)
                command = [
                    *compiler,
                    *FLAGS,
                    "-shared",
                    str(SOURCES / "shim.c"),
                    "-o",
                    str(made),
                    "-ldl",
                    "-lpthread",
                ]
                subprocess.run(command, check=True, capture_output=True, text=True)
                made.replace(library)
    except subprocess.CalledProcessError as error:
        return f"its library did not compile: {error.stderr[-500:]}"
    except OSError as error:
        return f"it needs a C compiler, and a cache to build in ({error})"
    return library


def problem() -> str | None:
    """Why this machine cannot have it. The first call builds it, in about a second."""
    return built if isinstance(built := _built(), str) else None


def preloading() -> dict[str, str]:
    """For the environment of a new process. Without the variables above, it does nothing there."""
    theirs = os.environ.get("LD_PRELOAD", "")
    if problem() or str(_built()) in theirs:
        return {}
    return {"LD_PRELOAD": f"{theirs}:{_built()}".lstrip(":")}


@functools.cache
def _loaded() -> Any:
    program = ctypes.PyDLL(None)
    return program if hasattr(program, "mesh_harness_note") else None


def configure() -> None:
    """Read the variables again, as a forked rank must."""
    if _loaded():
        _loaded().mesh_harness_configure()


def is_logging() -> bool:
    return bool(_loaded() and os.environ.get(FILE_LOG))


def is_keeping() -> bool:
    """Whether this run is part of a crash test."""
    return is_logging() and bool(os.environ.get(KEPT_FOLDER))


def log_python_stacks() -> None:
    number = signal.SIGRTMAX - 2
    faulthandler.register(number, _loaded().mesh_harness_stacks_by(number), all_threads=False)
    _loaded().mesh_harness_stacks_registered()


def note(kind: str, number: int = 0, name: str = "", other: str = "") -> None:
    _loaded().mesh_harness_note(kind.encode(), ctypes.c_long(number), os.fsencode(name), other.encode())
