"""The Python environment that the probe runs in."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness._util import timing
from harness.bisect.model import BisectError

_SURVEY = """
import sys
sys.path = [entry for entry in sys.path if entry]
import importlib.metadata as metadata, importlib.util, json, os
try:
    torch = metadata.version("torch")
except metadata.PackageNotFoundError:
    torch = None
names = [name for entry in sys.path if os.path.isdir(entry) for name in os.listdir(entry)]
print("\\n" + json.dumps({
    "torch": torch,
    "tools": [name for name in ("pytest", "pip", "harness") if importlib.util.find_spec(name)],
    "installed": sorted(name for name in names if name.endswith((".dist-info", ".egg-info"))),
}))
"""


@dataclass(frozen=True)
class Environment:
    python: str
    torch: str | None
    tools: list[str]  # which of pytest, pip and harness it has
    installed: list[str]


def survey(python: str) -> Environment:
    """Look into an interpreter, given by name, by path, or by its virtual environment's folder."""
    found = shutil.which(python) or shutil.which(Path(python, "bin", "python"))
    if found is None:
        raise BisectError(f"--python {python}: no such interpreter or virtual environment.")
    executable = str(Path(found).absolute())  # resolving the link would leave the virtual environment
    try:
        answer = subprocess.run(
            [executable, "-B", "-c", _SURVEY],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timing.PYTHON_START,
        )
        return Environment(executable, **json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, IndexError, ValueError, TypeError) as error:
        raise BisectError(f"--python {python}: this is not a working Python 3 interpreter.") from error
