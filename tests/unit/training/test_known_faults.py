"""A known fault counts only with its own symptom, and Composer's absence is never silent."""

import pytest

import harness.composer.subjects.trainer  # noqa: F401 (pytester would drop it from sys.modules after the first run)

# In place of the harness's plugin, which these tests do not need.
OPTIONS = """
def pytest_addoption(parser):
    parser.addoption("--subject", action="append")
    parser.addini("ranks_subject", "", type="args")
"""
TESTS = """
import pytest
pytestmark = [pytest.mark.known_fault("tp optimizer"), pytest.mark.subjects("composer")]

def test_its_symptom(subject):
    raise ValueError("The same model must be passed to the optimizer and trainer")

def test_another_symptom(subject):
    raise ValueError("something new")

def test_fixed_upstream(subject):
    pass
"""


@pytest.fixture
def run(pytester, monkeypatch):
    def run(installed, *arguments):
        monkeypatch.setattr("tests.support.subjects.composer_is_installed", lambda: installed)
        pytester.makepyfile(TESTS)
        pytester.makeconftest(OPTIONS)
        return pytester.runpytest("-p", "no:mesh-harness", "-p", "tests.support.subjects", *arguments)

    return run


def test_a_new_symptom_and_an_upstream_fix_both_fail(run):
    result = run(True)
    result.assert_outcomes(xfailed=1, failed=2)
    result.stdout.fnmatch_lines(["*known faults of stock Composer*", "  1 x under TP the optimizer keeps*"])


def test_without_composer_they_skip_and_say_how_to_get_it(run):
    result = run(False)
    result.assert_outcomes(skipped=3)
    result.stdout.fnmatch_lines(["3 skipped. Composer is not installed*nox -s composer*"])


def test_require_composer_turns_those_skips_into_errors(run):
    run(False, "--require-composer").assert_outcomes(errors=3)


def test_an_option_chooses_among_the_subjects(run):
    run(True, "--subject=reference").assert_outcomes(deselected=3)
    run(True, "--subject=composr").stderr.fnmatch_lines(["*no subject 'composr'*"])
