"""A pytest plugin that records each result as it comes, so that a crash or a hang loses nothing.

Like its neighbour, it runs in environments that have no mesh-harness.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Generator
from typing import Any

import pytest

_guard: Any = next(finder for finder in sys.meta_path if hasattr(finder, "record_bisect_event"))
_record = _guard.record_bisect_event

# pytest has put its own finder first, and that one would load an installed copy of a package with a plugin.
sys.meta_path.remove(_guard)
sys.meta_path.insert(0, _guard)


def pytest_addoption(parser: pytest.Parser) -> None:
    # The probe always overrides this setting, which `-p no:cacheprovider` would leave unknown.
    parser.addini("cache_dir", "Cache directory path", default=".pytest_cache")


def pytest_configure() -> None:
    faulthandler.register(signal.SIGUSR1, file=os.dup(2))  # shows in the log where a probe hangs


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        marked = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
        _record("uncollected", test=report.nodeid, message=marked[-1] if marked else report.longreprtext)
    elif report.skipped:
        _record("skipped", test=report.nodeid, message=_skip_reason(report))


def pytest_runtest_logstart(nodeid: str) -> None:
    _record("started", test=nodeid)


def pytest_runtest_logfinish(nodeid: str) -> None:
    _record("finished", test=nodeid)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if call.excinfo:  # on the report, so that it crosses from an xdist worker
        report.bisect_message = "\n".join(_messages(call.excinfo.value, set()))
        report.bisect_import_error = isinstance(call.excinfo.value, ImportError)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        _record(
            "failed",
            test=report.nodeid,
            message=getattr(report, "bisect_message", None) or report.longreprtext,
            import_error=getattr(report, "bisect_import_error", False),
        )
    elif report.skipped:
        _record("skipped", test=report.nodeid, message=_skip_reason(report))
    elif report.when == "call":
        _record("passed", test=report.nodeid)


def _skip_reason(report: pytest.CollectReport | pytest.TestReport) -> str:
    return report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"


def _messages(error: BaseException | None, seen: set[int]) -> list[str]:
    """The error and its causes, without the traceback: a pattern must not match the test's own source."""
    if error is None or id(error) in seen:
        return []
    seen.add(id(error))
    messages = ["".join(traceback.format_exception_only(type(error), error)).strip()]
    members = getattr(error, "exceptions", ())
    for inner in [*(members if isinstance(members, tuple) else ()), error.__cause__]:
        messages += _messages(inner, seen)
    return messages
