"""A pytest plugin: runs a test on each subject, and holds stock Composer to its known faults."""

from collections import Counter
from dataclasses import replace

import pytest

from harness.composer.subjects import SUBJECTS, composer_is_installed, make_subject
from harness.composer.subjects.protocol import Settings
from tests.support.known_faults import FAULTS

_NO_COMPOSER = 'Composer is not installed: run `pip install ".[composer]"`, or `nox -s composer`'
_KNOWN = "Composer: "


class KnownSymptom(Exception):
    """The test failed in just the way that its known fault predicts."""


def configured(subject, async_save=False, **fsdp):
    return replace(subject, settings=Settings(fsdp, async_save=async_save))


def pytest_addoption(parser):
    group = parser.getgroup("subjects")
    group.addoption(
        "--require-composer", action="store_true", help="fail the tests that would skip for lack of it"
    )
    group.addoption("--full-matrix", action="store_true", help="add every combination, and the slowest tests")


def pytest_configure(config):
    for marker in (
        "composer: runs on Composer, or needs it",
        "subjects(*names): runs on these subjects alone",
        "known_fault(name): on stock Composer, must fail with the symptom in tests/support/known_faults.py",
        "full_matrix: runs only with --full-matrix",
        "costly: CI runs it on gloo with the reference, but not again emulated or beside Composer",
    ):
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc):
    if "subject" in metafunc.fixturenames:
        marks = {name: [pytest.mark.composer] * (name != "reference") for name in SUBJECTS}
        metafunc.parametrize(
            "subject", [pytest.param(name, marks=marks[name]) for name in SUBJECTS], indirect=True
        )


@pytest.fixture
def subject(request):
    return make_subject(request.param)


def _subject_of(item):
    return item.callspec.params.get("subject") if hasattr(item, "callspec") else None


def _fault_of(item):
    mark = item.get_closest_marker("known_fault")
    return FAULTS[mark.args[0]] if mark and _subject_of(item) == "composer" else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("subject") or config.getini("ranks_subject") or SUBJECTS
    if unknown := sorted(set(chosen) - set(SUBJECTS)):
        raise pytest.UsageError(f"There is no subject {unknown[0]!r}. Choose from {', '.join(SUBJECTS)}.")

    def exists(item):
        if item.get_closest_marker("full_matrix") and not config.getoption("full_matrix"):
            return False
        return all(_subject_of(item) in mark.args for mark in item.iter_markers("subjects"))

    items[:] = filter(exists, items)
    config.hook.pytest_deselected(items=[item for item in items if _subject_of(item) not in (None, *chosen)])
    items[:] = [item for item in items if _subject_of(item) in (None, *chosen)]
    for item in items:
        if fault := _fault_of(item):
            item.add_marker(
                pytest.mark.xfail(reason=_KNOWN + fault.summary, raises=KnownSymptom, strict=True)
            )


def pytest_runtest_setup(item):
    if item.get_closest_marker("composer") and not composer_is_installed():
        if item.config.getoption("require_composer"):
            pytest.fail(_NO_COMPOSER, pytrace=False)
        pytest.skip(_NO_COMPOSER)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        if (fault := _fault_of(item)) and fault.shown_by(error):
            raise KnownSymptom(fault.summary) from error
        raise


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.wasxfail for report in terminalreporter.stats.get("xfailed", ()))
    if known := {reason.partition(_KNOWN)[2]: count for reason, count in reasons.items() if _KNOWN in reason}:
        terminalreporter.section("known faults of stock Composer")
        for summary, count in known.items():
            terminalreporter.line(f"{count:3} x {summary}")
        terminalreporter.line("harness.composer.patch() fixes them: see docs/composer.md")
    skips = terminalreporter.stats.get("skipped", ())
    if count := sum(_NO_COMPOSER in str(report.longrepr) for report in skips):
        terminalreporter.line(f"{count} skipped. {_NO_COMPOSER}.")
