import json

import pytest

from harness.bisect.judge import Evidence, combine, in_view_of, judge_config, judge_pytest
from harness.bisect.model import Outcome

IMPORTING = {"event": "importing", "module": "toy"}
IMPORTED = [IMPORTING, {"event": "imported", "module": "toy", "file": "toy.py"}]
BROKEN = [IMPORTING, {"event": "import_failed", "module": "toy", "type": "OSError", "message": "no libcuda"}]
FOREIGN = {"event": "foreign", "module": "toy", "file": "/site/toy.py"}
STARTED = {"event": "started", "test": "t"}


def ran(result, message="", test="t", import_error=False):
    event = {"event": result, "test": test, "message": message, "import_error": import_error}
    return [{"event": "started", "test": test}, event, {"event": "finished", "test": test}]


MISSING_NAME = [*IMPORTED, *ran("failed", "ImportError: no name x", import_error=True)]
PYTEST_CASES = {
    "passes": (0, [*IMPORTED, *ran("passed")], None, "good"),
    "fails": (1, [*IMPORTED, *ran("failed", "boom")], None, "bad"),
    "passes on another copy": (0, [*IMPORTED, FOREIGN, *ran("passed")], None, "skip"),
    "fails on another copy": (1, [*IMPORTED, FOREIGN, *ran("failed")], None, "skip"),
    "fails before any import": (1, ran("failed"), None, "skip"),
    "passes by catching the failed import": (0, [*BROKEN, *ran("passed")], None, "skip"),
    "broken import, though the pattern matches": (1, [*BROKEN, *ran("failed", "no libcuda")], "cuda", "skip"),
    "missing name": (1, MISSING_NAME, None, "skip"),
    "missing name is what is sought": (1, MISSING_NAME, "no name", "bad"),
    "second failure matches": (1, [*IMPORTED, *ran("failed", "a"), *ran("failed", "b", "u")], "b", "bad"),
    "hangs in a test": (None, [*IMPORTED, STARTED], None, "bad"),
    "hangs in the import": (None, [IMPORTING], None, "bad"),
    "ranks hang in the import": (1, [IMPORTING, *ran("failed", "harness.RunTimeout: ...")], None, "bad"),
    "ranks die in the import": (1, [IMPORTING, *ran("failed", "harness.RankDied: ...")], None, "skip"),
    "hangs at exit": (None, [*IMPORTED, *ran("passed")], None, "bad"),
    "hangs, but another failure is sought": (None, [*IMPORTED, STARTED], "NaN", "skip"),
    "crashes at exit": (-11, [*IMPORTED, *ran("passed")], None, "bad"),
    "crashes in collection": (-11, IMPORTED, None, "skip"),
    "calls pytest.exit": (2, [*IMPORTED, STARTED], None, "skip"),
    "passes, but pytest breaks": (3, [*IMPORTED, *ran("passed")], None, "skip"),
    "only collects": (0, IMPORTED, None, "skip"),
}


@pytest.mark.parametrize(("status", "events", "pattern", "verdict"), PYTEST_CASES.values(), ids=PYTEST_CASES)
def test_pytest_verdict(status, events, pattern, verdict):
    assert judge_pytest(Evidence(status, events), pattern).verdict == verdict


def test_missing_file_is_the_users_mistake_but_a_broken_conftest_may_be_the_revisions():
    missing = judge_pytest(Evidence(4, log="ERROR: file or directory not found: x.py\n"), None)
    conftest = judge_pytest(
        Evidence(4, log="ImportError while loading conftest 'c'.\nE   KeyError: 1\n"), None
    )
    assert (missing.cause, "x.py" in missing.detail) == ("wrong_probe", True)
    assert conftest == Outcome("skip", "the probe cannot be collected: KeyError: 1")


REPORT = json.dumps(
    {
        "verdict": "failed",
        "stages": [
            {"stage": "mesh", "verdict": "failed", "cause": "flat mesh"},
            {"stage": "training", "verdict": "passed"},
        ],
    }
)
CONFIG_CASES = {
    "passes": (Evidence(0, IMPORTED, stdout="{}"), "good"),
    "fails": (Evidence(1, IMPORTED, stdout=REPORT), "bad"),
    "no full answer": (Evidence(3, IMPORTED, stdout="{}"), "skip"),
    "traceback": (Evidence(1, IMPORTED, log="KeyError: 1"), "skip"),
    "cannot be imported": (Evidence(1, BROKEN, stdout=REPORT), "skip"),
    "never imports it": (Evidence(0, stdout="{}"), "skip"),
    "hangs": (Evidence(None, IMPORTED), "bad"),
}


@pytest.mark.parametrize(("evidence", "verdict"), CONFIG_CASES.values(), ids=CONFIG_CASES)
def test_config_verdict(evidence, verdict):
    assert judge_config(evidence, None).verdict == verdict


def test_config_failure_is_the_failed_stage_alone():
    evidence = Evidence(1, IMPORTED, stdout=REPORT)
    assert judge_config(evidence, None).detail == "mesh: flat mesh"
    assert judge_config(evidence, "training").verdict == "skip"


def test_cure_of_a_failed_stage_has_its_own_line():
    stage = {"name": "mesh", "verdict": "failed", "detail": "It is flat.", "cure": "Apply the patch."}
    evidence = Evidence(1, IMPORTED, stdout=json.dumps({"stages": [stage]}))
    assert judge_config(evidence, None).detail == "mesh: It is flat.\nApply the patch."


def test_config_that_check_refuses_is_wrong_input():
    outcome = judge_config(Evidence(2, log="Error: duplicate key\n"), None)
    assert (outcome.cause, "duplicate key" in outcome.detail) == ("wrong_probe", True)


@pytest.mark.parametrize(
    ("verdicts", "combined"), [("good good", "good"), ("good skip", "skip"), ("skip bad good", "bad")]
)
def test_repeats_combine(verdicts, combined):
    assert combine([Outcome(verdict) for verdict in verdicts.split()]).verdict == combined


@pytest.mark.parametrize(
    ("passed", "skipped", "verdict"),
    [(["b::other"], ["a::it"], "skip"), (["b::other"], ["a"], "skip"), (["a::it"], ["b::other"], "good")],
)
def test_pass_counts_only_if_the_failing_test_ran(passed, skipped, verdict):
    bad_end = Outcome("bad", failed=["a::it"])
    assert in_view_of(Outcome("good", passed=passed, skipped=skipped), bad_end).verdict == verdict


def test_unknown_pytest_option_is_named():
    log = "ERROR: usage: python -m pytest\npython -m pytest: error: unrecognized arguments: --x\n  ini: -"
    assert "unrecognized arguments: --x" in judge_pytest(Evidence(4, log=log), None).detail
