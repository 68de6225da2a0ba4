"""What the user asked for, apart from the revisions."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness._util import timing
from harness.bisect.environment import Environment
from harness.bisect.journal import default_home, digest
from harness.bisect.probe import Probe

DEFAULT_PACKAGE = "mosaicml"
# Variables that are likely to change what a probe does. Most others change from one terminal to the next.
_SETTINGS = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTHONPATH", "FSDP_", "TORCH_", "NCCL_", "GLOO_", "CUDA_")


@dataclass(frozen=True)
class Request:
    probe: Probe
    repo: Path | None = None
    packages: Sequence[str] = ()
    python: str | None = None
    pattern: str | None = None
    repeat: int = 1
    timeout: float = timing.PROBE
    fixed: bool = False
    logs: Path = field(default_factory=default_home)

    def again(self, revision: str) -> str:
        """The command that runs the probe at one revision."""
        return shlex.join([*_program(), "bisect", "--step", "--at", revision, *self._options()])

    def _options(self) -> list[str]:
        options = [
            ("--repo", self.repo),
            *(("--package", package) for package in self.packages),
            ("--python", self.python),
            ("--match", self.pattern),
            ("--repeat", self.repeat if self.repeat != 1 else None),
            ("--timeout", f"{self.timeout:g}" if self.timeout != timing.PROBE else None),
        ]
        words = [word for name, value in options if value is not None for word in (name, str(value))]
        return [*words, *self.probe.as_options()]

    def identity(self, environment: Environment, ends: Sequence[str]) -> object:
        """Everything known beforehand that a verdict depends on."""
        return {
            "ends": list(ends),
            "options": self._options(),
            "directory": str(Path.cwd()),
            "environment": [environment.python, environment.installed],
            "files": {str(file): digest(file) for file in self.probe.files()},
            "variables": {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)},
        }


def _program() -> list[str]:
    """Under nox, or from an environment that is not active, the plain name would find another or none."""
    found = shutil.which("mesh-harness")
    if (
        found
        and Path(found).parent == Path(sys.executable).parent
        and "NOX_CURRENT_SESSION" not in os.environ
    ):
        return ["mesh-harness"]
    return [sys.executable, "-m", "harness"]
