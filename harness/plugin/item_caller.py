"""One test as the caller of runs: it gives them their settings, and adds what they leave to its report."""

import contextlib
import itertools
import os
import re
import shlex
import warnings
import zlib
from pathlib import Path
from typing import Any

import pytest

from harness._util.errors import TooFewGpus, WrongHardware
from harness.plugin import marks, settings
from harness.runtime.backends.choice import Placement
from harness.runtime.caller import Caller
from harness.runtime.options import FLAGGED, Options
from harness.runtime.outcome import RunOutcome

# Beside the backends' names in a report's `ranks_backends`, which xdist carries over.
FELL_BACK, TOO_FEW_GPUS, AUDITED = "fallback", "skipped", "audited"
_UNHANDLED = {
    True: ("threadexception", pytest.PytestUnhandledThreadExceptionWarning),
    False: ("unraisableexception", pytest.PytestUnraisableExceptionWarning),
}


class ItemCaller(Caller):
    def __init__(self, item: pytest.Item) -> None:
        self._item, self._config = item, item.config
        self._runs = itertools.count(1)
        self._verdict: str | None = None
        self.backends: set[str] = set()

    def _settings(self) -> Options:
        return settings.options(self._config).but(schedule=marks.parameter(self._item, marks.SCHEDULE))

    def options(self) -> Options:
        options, run = self._settings(), next(self._runs)
        return options.but(
            **{
                option.name: self._file(folder, f"-{run}{option.kind.per_run}")
                for option in FLAGGED
                if option.kind.per_run is not None and (folder := getattr(options, option.name))
            }
        )

    def placed(self, placement: Placement) -> None:
        if marks.lacks_nccl(self._item, placement.backend):
            raise WrongHardware(marks.NEEDS_NCCL)
        self.backends.add(FELL_BACK if placement.fell_back else placement.backend)

    def unplaced(self, error: WrongHardware) -> None:
        """A skip is no Exception, so a `pytest.raises` around the run cannot take it for its own."""
        if isinstance(error, TooFewGpus):
            self.backends.update([TOO_FEW_GPUS])
        raise pytest.skip.Exception(str(error), _use_item_location=True) from None

    def announce(self, text: str, urgent: bool = False) -> None:
        super().announce(text)
        capture: Any = self._config.pluginmanager.getplugin("capturemanager")
        if urgent and capture and capture.is_globally_capturing():
            with capture.global_and_fixture_disabled(), contextlib.suppress(OSError):
                super().announce(f"\n{text}")

    def finished(self, outcome: RunOutcome) -> None:
        super().finished(outcome)
        if outcome.audited:
            self.backends.update([AUDITED])
        self._verdict = str(outcome.verdict) if outcome.verdict else self._verdict
        for in_thread, text in () if outcome.has_failed() or outcome.verdict else outcome.unhandled:
            plugin, category = _UNHANDLED[in_thread]
            if self._config.pluginmanager.has_plugin(plugin):
                warnings.warn(category(text), stacklevel=1)

    def sign(self, report: pytest.TestReport) -> None:
        if self.backends and (report.when != "setup" or not report.passed):
            # For junit, which takes them from the teardown's report.
            labels = [("mesh-harness", "emulated GPUs")] if "emulated" in self.backends else []
            for properties in self._item.user_properties, report.user_properties:
                properties += [label for label in labels if label not in properties]
            vars(report)["ranks_backends"], self.backends = sorted(self.backends), set()
            if report.failed:
                self._explain(report)

    def _explain(self, report: pytest.TestReport) -> None:
        inside_file = self._item.nodeid.partition("::")[2]
        test = f"{os.path.relpath(self._item.path, self._config.invocation_params.dir)}::{inside_file}"
        again = f"Again: {shlex.join(['pytest', test, *settings.flags_for(self._settings())])}"
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("mesh-harness", again)  # type: ignore[union-attr]
        else:
            report.longrepr = f"{report.longrepr}\n\n{again}"
        if (folder := self._config.getoption("ranks_reports")) and self._verdict:
            self._file(folder, ".txt").write_text(f"{self._verdict}\n\n{again}\n", encoding="utf-8")

    def _file(self, folder: str, ending: str) -> Path:
        path = self._config.invocation_params.dir / folder
        path.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"[^\w.-]+", "_", self._item.name)[:100]
        return path / f"{name}-{zlib.crc32(self._item.nodeid.encode()):08x}{ending}"


CALLER = pytest.StashKey[ItemCaller]()
