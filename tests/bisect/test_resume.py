"""An interrupted search."""

import signal

import pytest

from tests.bisect.toys import FAILS, PASSES, snapshot, write

# On its third run, this sends the search the signal in STOP_WITH, and waits to be killed.
PROBE = """
import os, pathlib, time, toy

def test_value():
    with open("runs", "a") as runs:
        runs.write("x")
    if pathlib.Path("runs").read_text() == "xxx":
        os.kill(os.getppid(), int(os.environ["STOP_WITH"]))
        time.sleep(600)
    assert toy.VALUE <= int(pathlib.Path("limit.txt").read_text())
"""


def interrupt(bench, number):
    bench.history(PASSES, FAILS, "VALUE = 3")
    write(bench.work, {"test_probe.py": PROBE, "limit.txt": "1"})
    bench.env["STOP_WITH"] = str(number.value)
    before = snapshot(bench.repo)
    done = bench.bisect(*bench.ends())
    assert snapshot(bench.repo) == before
    return done


def test_search_resumes_after_ctrl_c_without_repeating_a_step(bench):
    done = interrupt(bench, signal.SIGINT)
    assert (done.returncode, "resume" in done.stderr) == (130, True)
    assert not list(bench.temp.iterdir())

    result = bench.search()
    assert result["first_bad"] == bench.commits[1]
    assert [step["resumed"] for step in result["steps"]] == [True, True, False]
    assert (bench.work / "runs").read_text() == "xxxx"


@pytest.mark.parametrize(
    "change", [{"limit.txt": "2"}, {"test_probe.py": PROBE.replace("<=", "- 1 <=")}], ids=["data", "test"]
)
def test_search_starts_afresh_when_the_probe_has_changed(bench, change):
    assert interrupt(bench, signal.SIGTERM).returncode == 130
    write(bench.work, change)
    result = bench.search()
    assert result["first_bad"] == bench.commits[2]
    assert not any(step["resumed"] for step in result["steps"])
