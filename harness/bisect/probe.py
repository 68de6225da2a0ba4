"""The two kinds of probe: a pytest selection, and `mesh-harness check` on a config."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from harness.bisect.judge import Evidence, judge_config, judge_pytest
from harness.bisect.model import Outcome

_TEST_FILE = re.compile(r"(test_.*|.*_test|conftest)\.py")


@dataclass(frozen=True)
class PytestProbe:
    arguments: Sequence[str]
    module: ClassVar[str] = "pytest"
    distribution: ClassVar[str] = "pytest"
    reports_on_stdout: ClassVar[bool] = False

    def command(self, scratch: Path) -> list[str]:
        # A cache of its own keeps pytest's files out of the checkout, and one step's results out of the next.
        cache = f"cache_dir={scratch / 'cache'}"
        return ["-m", "pytest", "-p", "mesh_harness_recorder", "--runxfail", "-o", cache, *self.arguments]

    def as_options(self) -> list[str]:
        return ["--", *self.arguments]

    def files(self) -> list[Path]:
        """The files that decide what is selected. A run cannot report those that are added after it."""
        named = [Path(argument.partition("::")[0]).absolute() for argument in self.arguments]
        selected = [path for path in named if _exists(path)]
        above = {folder / "conftest.py" for path in selected or [Path.cwd() / "_"] for folder in path.parents}
        files = {path for path in [*above, *selected] if path.suffix == ".py" and path.is_file()}
        for folder in selected or [Path.cwd()]:
            files.update(_test_files(folder))
        return sorted(files)

    def judge(self, evidence: Evidence, pattern: str | None) -> Outcome:
        return judge_pytest(evidence, pattern)


@dataclass(frozen=True)
class ConfigProbe:
    config: Path
    subject: str = "composer"
    world_size: int | None = None
    fsdp_version: str | None = None
    module: ClassVar[str] = "harness"
    distribution: ClassVar[str] = "mesh-harness"
    reports_on_stdout: ClassVar[bool] = True

    def command(self, scratch: Path) -> list[str]:
        return ["-m", "harness", "check", str(self.config.absolute()), *self._check_options(), "--json"]

    def as_options(self) -> list[str]:
        return ["--config", str(self.config), *self._check_options()]

    def _check_options(self) -> list[str]:
        options = {
            "--subject": self.subject,
            "--world-size": self.world_size,
            "--fsdp-version": self.fsdp_version,
        }
        return [word for name, value in options.items() if value is not None for word in (name, str(value))]

    def files(self) -> list[Path]:
        return [self.config.absolute()]

    def judge(self, evidence: Evidence, pattern: str | None) -> Outcome:
        return judge_config(evidence, pattern)


Probe = PytestProbe | ConfigProbe


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # a long -k expression is no file name
        return False


def _test_files(top: Path) -> Iterator[Path]:
    """Search as pytest does: not in hidden folders or virtual environments, which can be huge."""
    for folder, inner, names in os.walk(top):
        inner[:] = [] if "pyvenv.cfg" in names else [name for name in inner if not name.startswith(".")]
        yield from (Path(folder, name) for name in names if _TEST_FILE.fullmatch(name))
