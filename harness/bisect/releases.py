"""A package's releases, from whatever index the user's pip is set to use."""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from harness.bisect.environment import Environment
from harness.bisect.layout import find_packages, torch_pin
from harness.bisect.model import BisectError, Revision, Side, Tree, Unavailable
from harness.bisect.process import run_logged

_INSTALL_SECONDS = 1800
_NEAREST_SHOWN = 5


class Releases:
    def __init__(self, package: str, environment: Environment, scratch: Path) -> None:
        try:
            self._package = canonicalize_name(package, validate=True)
        except InvalidName as error:
            raise BisectError(f"--package {package!r} is not the name of a package.") from error
        self._pip = [*_find_pip(environment), "--disable-pip-version-check", "--no-input", "--no-color"]
        self._site = scratch / "release"
        self._expected: set[str] = set()

    @cached_property
    def _listed(self) -> list[Version]:
        # A release for another Python stays in the list, so that it shows as a skip and not as a gap.
        command = [*self._pip, "index", "versions", "--pre", "--ignore-requires-python", self._package]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        found = re.search(r"^Available versions: (.*)", done.stdout, re.MULTILINE)
        if found is None:
            raise BisectError(f"pip lists no releases of {self._package}: {_pip_error(done.stderr)}")
        return sorted({version for text in found[1].split(",") if (version := _parse(text))})

    def resolve(self, name: str) -> str:
        version = _parse(name)
        if version is None:
            raise BisectError(f"{name!r} is not a version of {self._package}. To search commits, add --repo.")
        if version in self._listed:
            return str(self._listed[self._listed.index(version)])
        # pip lists no yanked release, yet installs one on request, and a bad release is often yanked.
        trial = [*self._pip, "install", "--dry-run", "--no-deps", "-I", f"{self._package}=={version}"]
        if subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
            return str(version)
        below = [listed for listed in self._listed if listed < version][-_NEAREST_SHOWN:]
        above = [listed for listed in self._listed if listed > version][:_NEAREST_SHOWN]
        raise BisectError(
            f"{self._package} has no release {name}. The nearest are {', '.join(map(str, below + above))}. "
            "To search commits, add --repo."
        )

    def precedes(self, first: str, second: str) -> bool:
        return Version(first) < Version(second)

    def walk(self, old: str, new: str) -> "Halving":
        return Halving([old, *between(self._listed, Version(old), Version(new)), new])

    def prepare(self, revision: str, log: Path) -> Tree:
        shutil.rmtree(self._site, ignore_errors=True)
        options = ["--no-deps", "--no-compile", "--no-user", "--target", str(self._site)]
        status = run_logged(
            [*self._pip, "install", *options, f"{self._package}=={revision}"], log, _INSTALL_SECONDS
        )
        if status != 0:
            reason = "pip ran out of time" if status is None else _pip_error(log.read_text(errors="replace"))
            raise Unavailable(f"it cannot be installed: {reason}")
        files = [file.relative_to(self._site).as_posix() for file in self._site.rglob("*")]
        self._expected |= set(find_packages(files, ["."]))
        if not self._expected:
            raise Unavailable("it installs no Python package")
        needs = [need for found in distributions(path=[str(self._site)]) for need in found.requires or ()]
        return Tree(dict.fromkeys(self._expected, self._site), self._site, torch_pin(needs))

    def describe(self, revision: str) -> Revision:
        return Revision(revision)


def between(versions: Sequence[Version], old: Version, new: Version) -> list[str]:
    """Pre-releases count only if an end is one."""
    with_previews = old.is_prerelease or new.is_prerelease
    return [str(each) for each in versions if old < each < new and (with_previews or not each.is_prerelease)]


class Halving:
    """Bisects a list whose first entry is old and whose last is new."""

    def __init__(self, revisions: Sequence[str]) -> None:
        self._left = list(revisions[1:])
        self._skipped: set[str] = set()

    def next(self) -> str | None:
        untested = [revision for revision in self._left[:-1] if revision not in self._skipped]
        return untested[len(untested) // 2] if untested else None

    def mark(self, revision: str, side: Side) -> None:
        after = self._left.index(revision) + 1
        if side == "skip":
            self._skipped.add(revision)
        else:
            self._left = self._left[after:] if side == "old" else self._left[:after]

    def candidates(self) -> list[str]:
        return list(self._left)


def _find_pip(environment: Environment) -> list[str]:
    if "pip" in environment.tools:
        return [environment.python, "-m", "pip"]
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "--python", environment.python]
    if pip := shutil.which("pip"):
        return [pip, "--python", environment.python]
    raise BisectError(f"Searching releases needs pip. Run: {environment.python} -m ensurepip")


def _parse(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def _pip_error(output: str) -> str:
    lines = output.strip().splitlines() or ["no message"]
    return next((line for line in reversed(lines) if line.lower().startswith("error")), lines[-1])
