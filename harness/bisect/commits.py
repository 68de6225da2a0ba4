"""A repository's commits. All work happens in a scratch repository that borrows the user's objects."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from harness.bisect.layout import find_packages, import_name, torch_pin_in_source
from harness.bisect.model import BisectError, Revision, Side, Tree, Unavailable

# Hooks and `git bisect run` may export these, which would aim our commands at the user's checkout.
_LOCATION_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
)
_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "gc.auto=0", "log.showSignature=false")


class Git:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def attempt(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        env = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        try:
            return subprocess.run(
                ["git", "-C", str(self.folder), *settings, *arguments],
                env=env | {"GIT_LFS_SKIP_SMUDGE": "1"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="surrogateescape",
            )
        except FileNotFoundError as error:
            raise BisectError("git is not installed, and searching commits needs it.") from error

    def __call__(self, *arguments: str) -> str:
        done = self.attempt(*arguments)
        if done.returncode:
            raise BisectError(f"git {arguments[0]} failed in {self.folder}: {done.stderr.strip()}")
        return done.stdout.removesuffix("\n")

    def commit(self, name: str) -> str | None:
        found = self.attempt("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        return None if found.returncode else found.stdout.strip()

    def is_ancestor(self, first: str, second: str) -> bool:
        return self.attempt("merge-base", "--is-ancestor", first, second).returncode == 0

    def merge_bases(self, first: str, second: str) -> list[str]:
        return self.attempt("merge-base", "--all", first, second).stdout.split()


class Commits:
    def __init__(
        self, repo: Path, packages: Sequence[str], probe_files: Sequence[Path], scratch: Path
    ) -> None:
        self._users = Git(repo)  # only ever read
        found = self._users.attempt("rev-parse", "--git-common-dir")
        if found.returncode:
            raise BisectError(
                f"--repo {repo} is not a git repository that can be read: {found.stderr.strip()}"
            )
        common = (repo / found.stdout.removesuffix("\n")).resolve()
        self._prefix = PurePosixPath(self._users("rev-parse", "--show-prefix"))
        self._named = [import_name(package) for package in packages]
        self._expected = set(self._named)
        # A probe that is committed beside the package is the user's, and no part of a revision.
        self._probe_files = {
            os.path.normpath(self._prefix / os.path.relpath(file.resolve(), repo.resolve()))
            for file in probe_files
        }

        self._git = Git(scratch / "tree")
        self._git.folder.mkdir()
        object_format = self._users("rev-parse", "--show-object-format")
        self._git("init", "--quiet", "--template=", f"--object-format={object_format}")
        (self._git.folder / ".git/objects/info/alternates").write_bytes(bytes(common / "objects") + b"\n")
        self._cut_off: set[str] = set()
        if (common / "shallow").exists():
            shutil.copy(common / "shallow", self._git.folder / ".git")
            self._cut_off = set((common / "shallow").read_text().split())

    def current(self) -> str:
        """The commit that the user's own `git bisect` wants tested."""
        return self._users.commit("BISECT_HEAD") or self.resolve("HEAD")

    def resolve(self, name: str) -> str:
        commit = self._users.commit(name)
        if commit is None:
            hint = self._shallow_hint() if self._cut_off else f"If it is new, run: {self._fetch()}"
            raise BisectError(f"{name!r} names no commit in {self._users.folder}. {hint}")
        return commit

    def _fetch(self, *options: str) -> str:
        return shlex.join(["git", "-C", str(self._users.folder), "fetch", *options, "--tags"])

    def _shallow_hint(self) -> str:
        return f"The clone is shallow. To get its history, run: {self._fetch('--unshallow')}"

    def precedes(self, first: str, second: str) -> bool:
        return self._git.is_ancestor(first, second)

    def walk(self, old: str, new: str) -> "GitBisect":
        if self._cut_off & set(self._git("rev-list", new, "--not", old).split()):
            raise BisectError(f"Commits between the two ends are missing. {self._shallow_hint()}")
        if not self._git.merge_bases(old, new):
            hint = self._shallow_hint() if self._cut_off else "No commit leads from one to the other."
            raise BisectError(f"The two ends share no history. {hint}")
        found = self._packages(old) | self._packages(new)
        missing = [name for name in self._named if name not in found]
        if missing or not found:
            raise BisectError(
                f"Neither end has {' or '.join(missing) or 'a Python package'} at its top or under src/. "
                "Give --package the import name, and --repo the folder that holds it."
            )
        # A commit that lacks one of these must not fall back on an installed copy.
        self._expected |= set(found)
        return GitBisect(self._git, old, new)

    def _packages(self, commit: str) -> dict[str, str]:
        files = set(self._git("ls-tree", "-r", "-z", "--name-only", commit).split("\0")) - self._probe_files
        for top in (self._prefix, PurePosixPath()):
            found = find_packages(files, [str(top / "src"), str(top)], self._named)
            if found:
                return found
        return {}

    def prepare(self, revision: str, log: Path) -> Tree:
        self._git("clean", "-ffdxq")  # whatever the last probe left
        done = self._git.attempt("checkout", "--quiet", "--force", "--detach", revision)
        if done.returncode or "error:" in done.stderr:  # git can exit 0 though it could not read a file
            raise Unavailable(
                "it cannot be checked out (a clone made with --filter lacks old files; use a full one): "
                + done.stderr.strip().partition("\n")[0]
            )
        root = self._git.folder
        folders = dict.fromkeys(self._expected, ".") | self._packages(revision)
        if not folders:
            raise Unavailable("it has no Python package at its top or under src/")
        pin = torch_pin_in_source(root / self._prefix) or torch_pin_in_source(root)
        return Tree({name: root / folder for name, folder in folders.items()}, torch_pin=pin)

    def describe(self, revision: str) -> Revision:
        parents, _, subject = self._git("log", "-1", "--format=%P%n%s", revision).partition("\n")
        # For a merge, the files are those that it brought into its first parent.
        files = self._git("diff-tree", "-r", "-z", "--name-only", *parents.split()[:1], revision)
        return Revision(revision, subject, files.split("\0")[:-1])


class GitBisect:
    """git chooses each commit. We read its refs and never its words, which vary by version and language."""

    def __init__(self, git: Git, old: str, new: str) -> None:
        self._git = git
        self._new = new
        self._sides: dict[str, Side] = {old: "old", new: "new"}
        # If the old end is on a side branch, git first asks for the commit where the branches part.
        self._forks = [base for base in git.merge_bases(old, new) if base != old]
        git("update-ref", "--no-deref", "HEAD", new)
        git("bisect", "start", "--no-checkout", "--term-old=old", "--term-new=new", new, old, "--")

    def next(self) -> str | None:
        commit = self._git.commit("BISECT_HEAD")
        return None if commit in self._sides else commit

    def mark(self, revision: str, side: Side) -> None:
        self._sides[revision] = side
        if side == "new":
            self._new = revision
        self._git.attempt("bisect", side, revision)  # fails when only skips are left, or the fork is new

    def candidates(self) -> list[str]:
        if self._new in self._forks:
            return []
        olds = [commit for commit, side in self._sides.items() if side == "old"]
        left = self._git("rev-list", "--topo-order", "--reverse", self._new, "--not", *olds).split()
        # git takes a skipped fork for old, though only an old commit on the new end's branch shows that.
        unproven = [
            fork
            for fork in self._forks
            if self._sides.get(fork) == "skip"
            and not any(self._git.is_ancestor(fork, old) for old in olds[1:])
        ]
        return unproven + left
