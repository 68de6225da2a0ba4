"""Runs nox with the given arguments, installing it under .nox/ first. Needs nothing but Python."""

import os
import subprocess
import sys
import venv
from pathlib import Path

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("mesh-harness needs Python 3.10 or newer")

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".nox" / f"nox-{sys.version_info.major}.{sys.version_info.minor}"
PYTHON = HOME / "bin" / "python"

if not (HOME / "bin" / "nox").exists():
    venv.create(HOME, with_pip=True, clear=True, symlinks=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "nox>=2024.3"], check=True)
os.environ.setdefault("RUNNER_PYTHON", sys.executable)  # where noxfile.py looks for a CUDA torch
os.execv(PYTHON, [str(PYTHON), "-m", "nox", "--noxfile", str(ROOT / "noxfile.py"), *sys.argv[1:]])
