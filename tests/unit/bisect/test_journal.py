from dataclasses import replace

import pytest

from harness.bisect.environment import Environment
from harness.bisect.journal import Journal, open_journal
from harness.bisect.model import BisectError, Outcome, Step
from harness.bisect.probe import PytestProbe
from harness.bisect.request import Request

STEP = Step("1.0", Outcome("bad", "boom", failed=["t"]), 1, 1, 2.0, 1.0, "log", "<3")


def resumed(folder):
    journal = Journal(folder)
    journal.resume()
    return journal.get(STEP.revision)


def test_step_is_kept_until_the_search_finishes(tmp_path):
    journal = Journal(tmp_path)
    journal.add(STEP, [])
    assert resumed(tmp_path) == replace(STEP, resumed=True)
    journal.finish()
    assert resumed(tmp_path) is None


@pytest.mark.parametrize("damage", ["", "[]", '{"steps": [{}]}'])
def test_damaged_journal_is_an_empty_one(tmp_path, damage):
    (tmp_path / "unfinished.json").write_text(damage)
    assert resumed(tmp_path) is None


def test_same_search_cannot_run_twice_at_once(tmp_path):
    with (
        open_journal(tmp_path, "one"),
        open_journal(tmp_path, "another"),
        pytest.raises(BisectError, match="already running"),
        open_journal(tmp_path, "one"),
    ):
        pass


def test_whatever_can_change_a_verdict_makes_another_search(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tests").mkdir()
    request, environment = Request(PytestProbe(["tests"])), Environment("python", None, [], ["torch-2.7"])
    seen = [request.identity(environment, ["1", "2"])]

    def assert_new(request=request, environment=environment):
        identity = request.identity(environment, ["1", "2"])
        assert identity not in seen
        seen.append(identity)

    for change in ({"pattern": "x"}, {"repeat": 2}, {"timeout": 1}, {"probe": PytestProbe(["tests", "-x"])}):
        assert_new(replace(request, **change))
    assert_new(environment=replace(environment, installed=["torch-2.8"]))
    for added in ("tests/test_new.py", "conftest.py"):
        (tmp_path / added).touch()
        assert_new()
    monkeypatch.setenv("FSDP_VERSION", "another")
    assert_new()
    (tmp_path / "tests" / "notes.txt").touch()
    assert request.identity(environment, ["1", "2"]) == seen[-1]
