"""What a real run of pytest at one commit is taken to mean."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.bisect.toys import FAILS, PASSES, PROBE, log_of, write

STATUS = {"good": 0, "bad": 1, "skip": 125}
LATE_IMPORT = "def test_it():\n    import toy"
LATE_SUBMODULE = "import toy\ndef test_it():\n    import toy.part"
CASES = {
    "known fault": (
        FAILS,
        "import pytest, toy\n@pytest.mark.xfail(strict=True)\ndef test_it(): assert toy.VALUE == 1",
        "bad",
        "assert 2 == 1",
    ),
    "only skips": (FAILS, "import pytest, toy\ndef test_it(): pytest.skip('no GPU')", "skip", "no GPU"),
    "cannot be collected": (PASSES, "from toy import later", "skip", "cannot be collected"),
    "import raises in the test": ("1 / 0", LATE_IMPORT, "skip", "toy cannot be imported: ZeroDivisionError"),
    "import crashes in the test": ("import os; os._exit(1)", LATE_IMPORT, "skip", "toy cannot be imported"),
    "broken submodule": (
        {"toy/__init__.py": "", "toy/part.py": "a b"},
        LATE_SUBMODULE,
        "skip",
        "SyntaxError",
    ),
    "optional submodule": (
        {
            "toy/__init__.py": f"try: import toy.part\nexcept OSError: {FAILS}",
            "toy/part.py": "open('absent')",
        },
        PROBE,
        "bad",
        "assert 2 == 1",
    ),
    "exits 0 in the test": (PASSES, "import os, toy\ndef test_it(): os._exit(0)", "bad", "Crash"),
    "never imports it": (FAILS, "def test_it(): pass", "skip", "never imports toy"),
}


@pytest.mark.parametrize(("files", "probe", "verdict", "detail"), CASES.values(), ids=CASES)
def test_verdict(bench, files, probe, verdict, detail):
    bench.commit(files)
    bench.probe(probe)
    step = bench.step()
    assert (step["verdict"], step["exit"]) == (verdict, STATUS[verdict])
    assert detail in step["detail"]


def test_pattern_is_matched_against_the_error_and_not_the_source(bench):
    bench.commit(PASSES)
    bench.probe("import toy\ndef test_it():\n    assert toy.VALUE, 'sought'\n    raise KeyError('other')")
    assert bench.step("--match", "sought")["verdict"] == "skip"
    assert bench.step("--match", "KeyError.*other")["verdict"] == "bad"


def test_hang_is_bad_shows_its_place_and_leaves_no_process(bench):
    bench.commit(PASSES)
    bench.probe("""
        import pathlib, subprocess, time, toy

        def test_waits():
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            pathlib.Path("pid").write_text(str(child.pid))
            time.sleep(600)
    """)
    step = bench.step("--timeout", 4)
    assert (step["verdict"], "Hang" in step["detail"]) == ("bad", True)
    assert "in test_waits" in log_of(step)
    pid = int((bench.work / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_child_that_puts_another_copy_first_still_gets_the_revision(bench):
    bench.commit(FAILS)
    bench.install_copy({"toy/__init__.py": PASSES})
    bench.probe("""
        import subprocess, sys

        def test_in_a_child():
            code = "import sys; sys.path.insert(0, '../installed'); import toy, os; os._exit(toy.VALUE)"
            assert subprocess.run([sys.executable, "-c", code]).returncode == 2
    """)
    assert bench.step()["verdict"] == "good"


def test_commit_without_the_package_does_not_fall_back_on_the_installed_copy(bench):
    commits = bench.history(PASSES, {"toy/__init__.py": None}, FAILS)
    bench.install_copy({"toy/__init__.py": PASSES})
    assert bench.search()["candidates"] == commits[1:]


def test_editable_install_cannot_supply_a_missing_submodule_and_users_sitecustomize_runs(bench):
    bench.commit(PASSES)
    finder = """
        import importlib.machinery, os, sys

        class Editable:
            def find_spec(name, path=None, target=None):
                if name.startswith("toy."):
                    folder = os.path.dirname(__file__) + "/toy"
                    return importlib.machinery.PathFinder.find_spec(name, [folder])

        sys.meta_path.append(Editable)
    """
    bench.install_copy({"sitecustomize.py": finder, "toy/__init__.py": "", "toy/part.py": ""})
    bench.probe(LATE_SUBMODULE)
    step = bench.step()
    assert step["verdict"] == "skip"
    assert "No module named 'toy.part' in this revision" in step["detail"]


def test_chosen_python_needs_only_pytest_and_a_copy_loaded_at_its_start_is_caught(bench):
    bench.commit(FAILS)
    venv = bench.top / "other env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    assert "needs pytest" in bench.bisect("--step", "--repo", bench.repo, "--python", venv).stderr

    site = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    for entry in Path(pytest.__file__).parents[1].iterdir():
        if "harness" not in entry.name and entry.suffix != ".pth":
            (site / entry.name).symlink_to(entry)
    bench.probe(f"import sys\nassert sys.prefix == {str(venv)!r}\n{PROBE}")
    assert bench.step("--python", venv)["verdict"] == "bad"

    write(site, {"toy/__init__.py": PASSES, "early.pth": "import toy"})
    step = bench.step("--python", venv)
    assert step["verdict"] == "skip"
    assert f"imported from {site}" in step["detail"]


def test_package_that_is_a_pytest_plugin_comes_from_the_revision(bench):
    bench.commit(FAILS)
    bench.install_copy({"toy/__init__.py": PASSES})
    step = bench.step(probe=["-p", "toy", "-p", "no:cacheprovider", "--strict-config", "test_probe.py"])
    assert step["verdict"] == "bad"
