"""Small repositories, package indexes and probes for the bisect command to work on."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

PASSES, FAILS = "VALUE = 1\n", "VALUE = 2\n"
PROBE = """
import toy

def test_value():
    assert toy.VALUE == 1
"""


def write(folder, files):
    for name, text in files.items():
        file = folder / name
        if text is None:
            file.unlink()
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(textwrap.dedent(text))


def snapshot(folder):
    return {
        file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()
    }


def _heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a suite that runs as a background job ignores it


class Bench:
    """A user's machine: a working directory, a repository and an index, all on paths with spaces."""

    def __init__(self, tmp_path):
        self.top = tmp_path.resolve() / "a user's files"
        self.work, self.repo, self.index, self.temp = (self.top / f"my {name}" for name in "writ")
        for folder in (self.work, self.repo, self.index, self.temp):
            folder.mkdir(parents=True)
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "GIT_"))
        }
        self.env |= {
            "XDG_CACHE_HOME": str(self.top / "cache"),
            "TMPDIR": str(self.temp),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # most of pytest's start-up time
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": self.index.as_uri(),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        self.git("init", "-q", "-b", "main")
        self.commits = []
        self.probe(PROBE)

    def run(self, *command, cwd=None):
        return subprocess.run(
            command,
            cwd=cwd or self.work,
            env=self.env,
            capture_output=True,
            text=True,
            preexec_fn=_heed_ctrl_c,
        )

    def git(self, *arguments):
        done = self.run(
            "git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", *arguments, cwd=self.repo
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def commit(self, files, subject=None):
        """`files` may be just the source of the package `toy`."""
        write(self.repo, {"toy/__init__.py": files} if isinstance(files, str) else files)
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", subject or f"Change {len(self.commits)}")
        self.commits.append(self.git("rev-parse", "HEAD"))
        return self.commits[-1]

    def history(self, *revisions):
        return [self.commit(files) for files in revisions]

    def release(self, version, source, *metadata, yanked=False):
        folder = self.index / "toy-dist"
        folder.mkdir(exist_ok=True)
        name, info = f"toy_dist-{version}-py3-none-any.whl", f"toy_dist-{version}.dist-info"
        with zipfile.ZipFile(folder / name, "w") as wheel:
            wheel.writestr("toy/__init__.py", source)
            head = ["Metadata-Version: 2.1", "Name: toy-dist", f"Version: {version}"]
            wheel.writestr(f"{info}/METADATA", "\n".join([*head, *metadata, ""]))
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        mark = ' data-yanked="broken"' if yanked else ""
        with (folder / "index.html").open("a") as page:
            page.write(f'<a href="{name}"{mark}>{name}</a>\n')

    def probe(self, source):
        write(self.work, {"test_probe.py": source})

    def command(self, *options, probe=("test_probe.py",)):
        return [sys.executable, "-m", "harness", "bisect", *map(str, options), "--", *probe]

    def bisect(self, *options, cwd=None, **probe):
        return self.run(*self.command(*options, **probe), cwd=cwd)

    def ends(self):
        return ["--repo", self.repo, "--good", self.commits[0], "--bad", self.commits[-1]]

    def answer(self, *options, **keywords):
        """The JSON result, with the exit status under "exit"."""
        done = self.bisect("--json", *options, **keywords)
        assert done.stdout, done.stderr
        return json.loads(done.stdout) | {"exit": done.returncode}

    def search(self, *options, **keywords):
        return self.answer(*self.ends(), *options, **keywords)

    def step(self, *options, **keywords):
        return self.answer("--step", "--repo", self.repo, *options, **keywords)

    def install_copy(self, files):
        """Stands for a copy of the package in site-packages."""
        write(self.top / "installed", files)
        self.env["PYTHONPATH"] = str(self.top / "installed")


def log_of(step):
    return Path(step["log"]).read_text()
