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

# Each of hundreds of processes would otherwise compile the harness again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = Path(__file__).resolve().parent
TORCH, MYPY = "torch==2.13.0", "mypy==2.5.0"
REPORTS = ROOT / "reports"
# What depends on the torch version, and so runs again beside Composer's torch 2.7.
VERSION_BOUND = [
    f"tests/distributed/test_{name}.py"
    for name in ("shims", "hangs", "mismatches", "no_false_alarm", "probes", "sync_fix")
] + ["tests/unit/torch"]
NEED_GPUS = [f"tests/distributed/{name}" for name in ("conformance", "test_nccl.py", "test_composer_cuda.py")]
# These choose their own backend, or use none.
ONCE = (
    "check_command",
    "interceptors",
    "manual_checks",
    "no_false_alarm",
    "probes",
    "schedules",
    "shims",
    "simulate",
)
NATIVE, SHIM = (ROOT / "harness" / part / "native" for part in ("emulation", "files"))
BUILD = "from harness.emulation import build; build.ensure(print)"
COMPILER_FLAGS = (
    "import sysconfig, torch.utils.cpp_extension as torch, harness.emulation.build as build; "
    "folders = *torch.include_paths(), sysconfig.get_path('include'); "
    "print(*build.FLAGS, *('-isystem' + folder for folder in folders), sep='\\n')"
)
# A lent torch's own script would start another session's Python.
TORCHRUN = '#!/bin/sh\nexec "$(dirname "$0")/python" -m torch.distributed.run "$@"\n'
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
    (torchrun := Path(session.bin, "torchrun")).write_text(TORCHRUN)
    torchrun.chmod(0o755)


def install(session: nox.Session, *more: str) -> None:
    lend_torch(session)
    session.install("-e", ".[test]", *more)


def install_with_composer(session: nox.Session) -> None:
    session.install("-e", ".[test,composer]")
    session.run_install("python", "-c", "import composer")


def build_emulation(session: nox.Session) -> None:
    """As part of the installation, so that no test's deadline has to cover it."""
    session.run_install("python", "-c", BUILD)


def pytest(session: nox.Session, folders: str, *arguments: str) -> None:
    """Paths among the user's arguments take the place of `folders`."""
    session.run("python", "-m", "pytest", "-o", f"testpaths={folders}", *arguments, *session.posargs)


def affordable(session: nox.Session, *marks: str) -> str:
    """CI repeats the suite without its costly tests. Given any argument, a session leaves nothing out."""
    return "-m" + " and ".join(marks if session.posargs else [*marks, "not costly"])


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
        later = "emulated", "tools", "oldest_pytest", "composer"
        installs = [pool.submit(beside, "--install-only", "-s", name) for name in later]
        quick = pool.submit(beside, "-s", "lint", "unit")
        statuses = [in_turn("-s", "distributed", "wheel")]
        for name, installed in zip(later, installs, strict=True):
            installed.result()
            statuses.append(in_turn("--no-install", "-s", name))
    for job in (each.result() for each in (*installs, quick)):
        print(job.stdout)
        statuses.append(job.returncode)
    if any(statuses):
        session.error("a job failed: see its summary above")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code; mypy and the import contracts on the source; format and warnings of the C++."""
    checkers = "ruff==0.17.8", MYPY, "import-linter==2.18", "clang-format==23.1.5"
    install(session, *checkers, "types-psutil", "types-PyYAML")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")
    session.run(
        "clang-format", "--dry-run", "--Werror", *map(str, sorted([*NATIVE.iterdir(), *SHIM.iterdir()]))
    )
    session.run("cc", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", str(SHIM / "shim.c"), external=True)
    strictly = "-fsyntax-only", "-Wall", "-Wextra", "-Werror", *ask(session, COMPILER_FLAGS).splitlines()
    session.run(os.environ.get("CXX", "c++"), *strictly, str(NATIVE / "module.cpp"), external=True)


@nox.session
def unit(session: nox.Session) -> None:
    """The tests that start no ranks."""
    install(session, MYPY)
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
    on_gpus = "--ranks-strict-gpu", f"--ranks-reports={REPORTS}"
    if Path("/dev/nvidiactl").exists() or any(word.endswith("nccl") for word in session.posargs):
        # Composer has a torch of its own, and so a session of its own.
        session.notify("composer", [*on_gpus, f"--junitxml={REPORTS / 'composer.xml'}", *session.posargs])
    pytest(session, "tests/distributed", *on_gpus, f"--junitxml={REPORTS / 'junit.xml'}")


@nox.session
def emulated(session: nox.Session) -> None:
    """The regression suite on emulated GPUs, under the race detector, and the emulation's own tests."""
    install(session)
    build_emulation(session)
    ignored = [f"--ignore=tests/distributed/test_{name}.py" for name in ONCE]
    pytest(
        session,
        "tests/emulation tests/distributed",
        "--ranks-backend=emulated",
        affordable(session),
        *ignored,
    )


@nox.session
def tools(session: nox.Session) -> None:
    """The launcher, the plugin, torchrun, the audit, attach and the manual's examples, end to end."""
    install(session, "pytest-xdist", "pytest-cov")
    pytest(
        session,
        "tests",
        *(f"--ignore=tests/{name}" for name in ("unit", "bisect", "distributed", "emulation")),
    )


@nox.session
def oldest_pytest(session: nox.Session) -> None:
    """The plugin on pytest 7.4, which Composer pins."""
    install(session, "pytest==7.4.4")
    pytest(
        session,
        " ".join(f"tests/plugin/test_{name}.py" for name in ("drop_in", "hidden_failures", "settings")),
    )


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
    for file in ROOT / "harness" / "py.typed", *NATIVE.iterdir(), *SHIM.iterdir():
        shipped = f"r.files('harness') / {str(file.relative_to(ROOT / 'harness'))!r}"
        session.run(
            "python", "-c", f"import importlib.resources as r; assert ({shipped}).is_file()", log=False
        )
    session.run("python", "-c", "import importlib.util as u; assert u.find_spec('pytest') is None")
    session.run("mesh-harness", "check", "hsdp-2x4.yaml", "--max-ranks=4")
    session.install("pytest")
    (outside / "pytest.ini").touch()  # so that the checkout's settings are not found above
    session.run("python", "-m", "pytest", "test_sum.py")


@nox.session
def composer(session: nox.Session) -> None:
    """Real Composer on its own torch 2.7. A test that skips for want of Composer fails here."""
    install_with_composer(session)
    build_emulation(session)
    if session.posargs not in ([], ["--full-matrix"]):
        pytest(session, "tests", "--require-composer", "-mcomposer")
        return
    pytest(session, "tests", "--require-composer", affordable(session, "composer", "not nccl_only"))
    pytest(session, " ".join(VERSION_BOUND), affordable(session))
    pytest(session, " ".join(NEED_GPUS), "--require-composer", "--ranks-backend=emulated")


@nox.session
@nox.parametrize("torch", ["2.7.0", "2.8.0", "2.9.1", "2.10.0", "2.11.0", "2.12.1", "2.13.0", "2.14.1"])
def versions(session: nox.Session, torch: str) -> None:
    """The version-bound tests on each torch. It is not part of `everything`, as each is a 6 GB install."""
    session.install("-e", ".[test]", f"torch=={torch}")
    build_emulation(session)
    pytest(session, " ".join([*VERSION_BOUND, "tests/distributed/test_interceptors.py", "tests/hangs"]))
    emulation = [f"tests/emulation/test_{name}.py" for name in ("stream_races", "limits", "parallelisms")]
    pytest(session, " ".join([*NEED_GPUS, *emulation]), "--ranks-backend=emulated", "-mnot composer")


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
