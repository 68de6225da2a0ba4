"""Compiles the C++ once for each build of torch, tries it, and keeps it in the user's cache."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

NAME = "mesh_harness_emulation"
SOURCES = Path(__file__).with_name("native")
FLAGS = ["-std=c++20", "-O2", "-g0", "-DNDEBUG", "-fvisibility=hidden", "-DUSE_DISTRIBUTED"]
_TRIED = "passed-self-test"
_COMPILE = """
import os, sys, ninja
from torch.utils.cpp_extension import load
os.environ["PATH"] += os.pathsep + ninja.BIN_DIR
name, source, folder, *flags = sys.argv[1:]
load(name, [source], extra_cflags=flags, build_directory=folder, is_python_module=True)
"""


class CannotEmulate(RuntimeError):
    """This machine or this torch cannot have emulated GPUs."""


@functools.cache
def _fingerprint() -> str:
    torch = find_spec("torch")
    assert torch and torch.origin
    parts = [
        path.read_bytes() for path in [Path(torch.origin).with_name("version.py"), *sorted(SOURCES.iterdir())]
    ]
    return hashlib.sha256(repr([parts, FLAGS, sysconfig.get_config_var("SOABI")]).encode()).hexdigest()[:16]


def library() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "mesh-harness" / "emulation" / _fingerprint() / f"{NAME}.so"


def ensure(announce: Callable[[str], None]) -> None:
    """Of several processes that want it at once, one builds it and the others wait."""
    folder = library().parent
    if (folder / _TRIED).exists():
        return
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler.partition(" ")[0]):
        raise CannotEmulate(
            f"emulated GPUs need a C++20 compiler, and {compiler!r} was not found. Install g++ 11 or newer "
            "(apt install g++, or dnf install gcc-c++), or name yours in CXX."
        )
    announce("mesh-harness: building the emulated GPU for this torch. It takes about a minute, once.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / _TRIED).exists():
                _build(folder, lock.fileno())
    except OSError as error:
        raise CannotEmulate(f"the emulated GPU cannot be built: {error}. XDG_CACHE_HOME moves it.") from None


def _build(folder: Path, lock: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted build left
    folder.mkdir()
    steps = {
        "did not compile. It needs g++ 11 or newer, and Python's headers (apt install python3-dev)": [
            _COMPILE,
            *(NAME, str(SOURCES / "module.cpp"), str(folder), *FLAGS),
        ],
        "failed its self-test, so this torch is refused": [
            "import sys; sys.path.insert(0, sys.argv[1]); import harness.emulation.self_test as t; t.main()",
            str(SOURCES.parents[2]),
        ],
    }
    for problem, arguments in steps.items():
        done = subprocess.run(
            [sys.executable, "-c", *arguments],
            cwd=folder,  # where no file of the user's can stand in for a module
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lock],  # if this process is killed, the lock lasts until the step has ended
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise CannotEmulate(f"the emulated GPU {problem}:\n{done.stdout[-3000:]}")
    (folder / _TRIED).touch()
