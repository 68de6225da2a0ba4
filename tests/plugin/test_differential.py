"""Generated suites with common conftest hooks end the same way plainly and on ranks."""

import random

import pytest

HEAD = "import os, threading, warnings, pytest\n"
HOOKS = {
    "slow tests run only when selected": """
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not (config.option.markexpr or config.option.keyword):
            item.add_marker(pytest.mark.skip(reason="slow"))
""",
    "soft assertions": """
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and getattr(item, "soft", None):
        report.outcome, report.longrepr = "failed", item.soft
    return report
""",
    "one error is forgiven": """
@pytest.hookimpl(hookwrapper=True, specname="pytest_runtest_makereport")
def pytest_forgive(call):
    report = (yield).get_result()
    if call.excinfo and call.excinfo.errisinstance(ConnectionError):
        report.outcome, report.longrepr = "passed", None
""",
    "a skip is a failure": """
@pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_makereport")
def pytest_no_skips(call):
    report = yield
    if report.skipped and report.when == "call" and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", "skipped"
    return report
""",
    "a test must have run its body": """
@pytest.hookimpl(wrapper=True, specname="pytest_runtest_makereport")
def pytest_need_a_body(item):
    report = yield
    if report.when == "call" and report.passed and not hasattr(item, "ran"):
        report.outcome, report.longrepr = "failed", "no body"
    return report
""",
    "a missing feature is a skip": """
@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except NotImplementedError:
        pytest.skip("not yet")
""",
    "a fixture checks for leaks": """
@pytest.fixture(autouse=True)
def no_leaks(request):
    yield
    assert not hasattr(request.node, "leak")
""",
}
BODIES = [
    "pass",
    "assert False",
    "pytest.skip('no')",
    "pytest.xfail('known')",
    "request.node.soft = 'soft'",
    "request.node.leak = True",
    "raise ConnectionError",
    "raise NotImplementedError",
    "warnings.warn('old')",
    "thread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join()",
    "assert request.config.option.markexpr or request.config.option.keyword",
]
MARKS = [
    "",
    "",
    "slow",
    "filterwarnings('error')",
    "xfail(raises=AssertionError, strict=True)",
    "skipif('True')",
]
SELECTIONS = [[], ["-m", "slow or not slow"], ["-k", "test_"], ["-W", "error"]]


def endings(recorder):
    """A marked test has one report, so a failure in any phase is a failure."""
    found = {}
    for report in recorder.getreports("pytest_runtest_logreport"):
        ending = f"x{report.outcome}" if hasattr(report, "wasxfail") else report.outcome
        if report.failed or found.get(report.nodeid, "passed") == "passed":
            found[report.nodeid] = "failed" if report.failed else ending
    return found


@pytest.mark.parametrize("seed", range(len(SELECTIONS)))
def test_a_generated_suite(pytester, run_pytest, seed):
    draw = random.Random(seed)
    hooks = draw.sample(sorted(HOOKS), 4) if seed else HOOKS
    pytester.makeini("[pytest]\nmarkers = slow\n  world_size")
    pytester.makeconftest(HEAD + "".join(HOOKS[name] for name in hooks))
    tests = [
        f"@pytest.mark.{mark}\n" * bool(mark) + f"def test_{n}(request): request.node.ran = True; {body}\n"
        for n, (body, mark) in enumerate([(body, draw.choice(MARKS)) for body in BODIES * 2])
    ]
    pytester.makepyfile(HEAD + "pytestmark = pytest.mark.world_size(2)\n" + "".join(tests))
    plain = endings(run_pytest("-o", "ranks_marker=false", *SELECTIONS[seed]).reprec)
    assert {"passed", "failed"} <= set(plain.values())
    assert endings(run_pytest(*SELECTIONS[seed]).reprec) == plain
