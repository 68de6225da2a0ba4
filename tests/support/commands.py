"""Helpers for tests that run `mesh-harness` as a user would."""

import os
import subprocess
import sys
from pathlib import Path

MESH_HARNESS = [sys.executable, "-m", "harness"]


def environment(**more):
    """In which `python` and `torchrun` are this Python's."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | more


def mesh_harness(*words, input="", **variables):
    """Its stdout has stderr too."""
    return subprocess.run(
        [*MESH_HARNESS, *map(str, words)],
        input=input,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment(**variables),
        timeout=200,
    )


def marked(script, mark):
    """`file.py:LINE` for the line that ends in `# mark`."""
    (line,) = [n for n, text in enumerate(script.read_text().splitlines(), 1) if text.endswith(f"# {mark}")]
    return f"{script.name}:{line}"
