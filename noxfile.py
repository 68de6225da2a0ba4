"""The project's jobs. `python3 run.py` runs the default ones, and `python3 run.py -l` lists them all."""

import fcntl
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

nox.options.sessions = ["everything"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).resolve().parent
TORCH = "torch==2.13.0"
REPORTS = ROOT / "reports"
# What depends on the torch version, and so runs again beside Composer's torch 2.7.
VERSION_BOUND = [
    f"tests/distributed/test_{name}.py"
    for name in ("shims", "hangs", "mismatches", "no_false_alarm", "sync_fix")
]
PYTHON_TAG = "import sys; print(sys.implementation.cache_tag)"
WHERE_CUDA_TORCH_IS = (
    "import torch, pathlib; torch.version.cuda and print(pathlib.Path(torch.__file__).parents[1])"
)


def ask(session: nox.Session, code: str) -> str:
    return subprocess.check_output([Path(session.bin, "python"), "-c", code], text=True).strip()


def lend_torch(session: nox.Session, folder: str | None = None) -> None:
    """Put a torch on the session's path: the one in `folder`, or one copy that all sessions share."""
    if not folder:
        shared = ROOT / ".nox" / f"{TORCH.replace('==', '-')}-{ask(session, PYTHON_TAG)}"
        folder = str(shared / "site-packages")
        with (ROOT / ".nox" / "torch.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (shared / "installed").exists():
                shutil.rmtree(shared, ignore_errors=True)
                session.install("--target", folder, TORCH)
                (shared / "installed").touch()
    site = Path(ask(session, "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (site / "lent-torch.pth").write_text(f"{folder}\n")


def install(session: nox.Session, *more: str) -> None:
    lend_torch(session)
    session.install("-e", ".[test]", *more)


def install_with_composer(session: nox.Session) -> None:
    session.install("-e", ".[test,composer]")


def pytest(session: nox.Session, folders: str, *arguments: str) -> None:
    """Paths among the user's arguments take the place of `folders`."""
    session.run("python", "-m", "pytest", "-o", f"testpaths={folders}", *arguments, *session.posargs)


@nox.session(venv_backend="none")
def everything(session: nox.Session) -> None:
    """Lint and every test. Jobs that start ranks take turns, and the rest run beside them."""
    command = [sys.executable, "-m", "nox", "--noxfile", __file__]

    def beside(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            ["nice", *command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def in_turn(*arguments: str) -> int:
        return subprocess.run([*command, *arguments]).returncode

    with ThreadPoolExecutor(1) as pool:
        installs = pool.submit(beside, "--install-only", "-s", "tools", "composer")
        quick = pool.submit(beside, "-s", "lint", "unit")
        statuses = [in_turn("-s", "distributed", "wheel")]
        installs.result()
        statuses.append(in_turn("--no-install", "-s", "tools", "composer"))
    for job in installs.result(), quick.result():
        print(job.stdout)
        statuses.append(job.returncode)
    if any(statuses):
        session.error("a job failed: see its summary above")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code; mypy and the import contracts on the source."""
    install(session, "ruff==0.17.8", "mypy==2.5.0", "import-linter==2.18", "types-psutil", "types-PyYAML")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session
def unit(session: nox.Session) -> None:
    """The tests that start no ranks."""
    install(session)
    pytest(session, "tests/unit tests/bisect")


@nox.session
def distributed(session: nox.Session) -> None:
    """The regression suite, on NCCL if there are GPUs. Leaves junit XML and hang reports in reports/."""
    runner = os.environ.get("RUNNER_PYTHON", sys.executable)
    found = subprocess.run([runner, "-c", WHERE_CUDA_TORCH_IS], capture_output=True, text=True).stdout.strip()
    if found and subprocess.check_output([runner, "-c", PYTHON_TAG], text=True).strip() != ask(
        session, PYTHON_TAG
    ):
        session.error(f"the CUDA torch in {found} is for another Python than this session's")
    session.log(
        f"Keeping the CUDA torch in {found}" if found else f"No CUDA torch is installed, so using {TORCH}"
    )
    lend_torch(session, found)
    session.install("-e", ".[test]")
    shutil.rmtree(REPORTS, ignore_errors=True)
    pytest(
        session,
        "tests/distributed",
        "--ranks-strict-gpu",
        f"--junitxml={REPORTS / 'junit.xml'}",
        f"--ranks-reports={REPORTS}",
    )


@nox.session
def tools(session: nox.Session) -> None:
    """The launcher, the plugin, torchrun, the commands and the manual's examples, end to end."""
    install(session, "pytest-xdist", "pytest-cov")
    pytest(session, "tests", "--ignore=tests/unit", "--ignore=tests/bisect", "--ignore=tests/distributed")


@nox.session(reuse_venv=False)
def wheel(session: nox.Session) -> None:
    """Install the wheel, and use it outside the checkout: first with no pytest, then as a plugin."""
    lend_torch(session)
    outside = Path(session.create_tmp()).resolve()
    session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", str(outside), ".")
    session.install(str(next(outside.glob("mesh_harness-*.whl"))))
    for example in "hsdp-2x4.yaml", "test_sum.py":
        shutil.copy(ROOT / "examples" / example, outside)
    session.chdir(outside)
    session.run(
        "python", "-c", "import importlib.resources as r; assert (r.files('harness') / 'py.typed').is_file()"
    )
    session.run("python", "-c", "import importlib.util as u; assert u.find_spec('pytest') is None")
    session.run("mesh-harness", "check", "hsdp-2x4.yaml")
    session.install("pytest")
    (outside / "pytest.ini").touch()  # so that the checkout's settings are not found above
    session.run("python", "-m", "pytest", "test_sum.py")


@nox.session
def composer(session: nox.Session) -> None:
    """Real Composer on its own torch 2.7. A test that skips for want of Composer fails here."""
    install_with_composer(session)
    pytest(session, "tests", "--require-composer", "-m", "composer or releases")
    if not session.posargs:
        pytest(session, " ".join(VERSION_BOUND))


@nox.session
def check(session: nox.Session) -> None:
    """`mesh-harness check` on a config (default: the example)."""
    install(session)
    session.chdir(session.invoked_from)
    session.run("mesh-harness", "check", *(session.posargs or [str(ROOT / "examples" / "hsdp-2x4.yaml")]))


@nox.session
def bisect(session: nox.Session) -> None:
    """`mesh-harness bisect` in Composer's environment."""
    install_with_composer(session)
    session.chdir(session.invoked_from)
    session.run("mesh-harness", "bisect", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Speed and memory, beside torch's own ways to test on ranks."""
    install(session)
    session.run("python", "benchmarks/bench.py", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """Thousands of launches with random faults, watching for wrong verdicts and leaks."""
    install(session)
    session.run("python", "benchmarks/soak.py", *session.posargs)
