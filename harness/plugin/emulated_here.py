"""Under --ranks-backend=emulated, pytest's own process has emulated GPUs too.

Test modules ask for `torch.cuda.is_available()` as they are imported, and a one-GPU test needs no ranks.
"""

from collections.abc import Generator

import pytest

from harness._util.errors import BackendUnavailable, Finding, RunError
from harness.emulation import disregard_visible_devices
from harness.runtime import backends
from harness.runtime.caller import current
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome


class EmulatedHere:
    def __init__(self, options: Options) -> None:
        self._options, self._backend = options, backends.named(options.backend)
        self._findings: list[Finding] = []
        try:
            self._backend.refuse(1, share_gpu=False)
        except BackendUnavailable as error:
            raise pytest.UsageError(f"mesh-harness: {error}") from None
        disregard_visible_devices()
        self._backend.set_up(options, self._findings.append)

    def pytest_report_header(self) -> str:
        return "mesh-harness: every test here sees emulated GPUs"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._backend.set_up(self._options, self._findings.append)  # so that a race is news again
        self._backend.drain()  # one test's unfinished work is no race with the next's
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        yield
        self._raise_findings()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        __tracebackhide__ = True
        yield
        self._raise_findings()

    def _raise_findings(self) -> None:
        __tracebackhide__ = True
        outcome = RunOutcome(1, self._backend.name, findings={finding: [0] for finding in self._findings})
        self._findings.clear()
        current().finished(outcome)
        for error in outcome.found(RunError):
            raise error
