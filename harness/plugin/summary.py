"""Says which backend is in use and what ran on it, and fails a GPU job that never touched a GPU."""

import os
from collections import Counter
from typing import Any

import pytest

from harness._util.errors import BackendUnavailable
from harness._util.wording import counted
from harness.files import shim
from harness.plugin import marks, settings
from harness.plugin.item_caller import AUDITED, FELL_BACK, TOO_FEW_GPUS
from harness.runtime.backends import choice
from harness.runtime.backends.flight_recorder import FOLDER_SETTING


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._requested = settings.options(config).backend
        self._counts: Counter[str] = Counter()
        self._introduced = False
        self._deselected: set[str] = set()

    def pytest_sessionstart(self) -> None:
        if folder := self._config.getoption("ranks_reports"):
            path = self._config.invocation_params.dir / folder
            path.mkdir(parents=True, exist_ok=True)
            patch = pytest.MonkeyPatch()
            patch.setenv(FOLDER_SETTING, os.fspath(path))
            self._config.add_cleanup(patch.undo)
        strict = self._config.getoption("ranks_strict_gpu") or self._config.getini("ranks_strict_gpu")
        try:
            choice.require_working(self._requested, strict)
        except BackendUnavailable as error:
            raise pytest.UsageError(f"mesh-harness: {error}") from None

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        return [self._introduction()] if any(map(marks.is_multi_rank, items)) else []

    def _introduction(self) -> str:
        from importlib import metadata

        self._introduced = True
        found = {name: next(iter(metadata.distributions(name=name)), None) for name in ("torch", "mosaicml")}
        versions = [f"{name} {package.version}" for name, package in found.items() if package]
        return f"mesh-harness: {choice.describe(self._requested)}; {', '.join(versions)}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._counts.update(getattr(report, "ranks_backends", ()))

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected.update(
            item.nodeid for item in items if isinstance(item, pytest.Item) and marks.is_multi_rank(item)
        )

    def _never_used_nccl(self) -> bool:
        ran_here = not hasattr(self._config, "workerinput") and not self._config.getoption("collectonly")
        return self._requested == "nccl" and ran_here and not self._counts["nccl"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._never_used_nccl() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = self._counts
        if counts:
            if not self._introduced:  # under xdist, or -q
                terminalreporter.write_line(self._introduction())
            fell_back, skipped = counts[FELL_BACK], counts[TOO_FEW_GPUS]
            line = f"multi-rank tests: {counts['nccl']} on NCCL, {counts['gloo'] + fell_back} on gloo"
            if counts["emulated"]:
                line += f", {counts['emulated']} on emulated GPUs"
            if counts[AUDITED]:
                line += f"; the audit found no fault in {counts[AUDITED]}"
            if fell_back or skipped:
                line += f"; for want of GPUs, {fell_back} fell back and {skipped} were skipped"
            terminalreporter.write_line(line)
            if problem := shim.problem():
                terminalreporter.write_line(f"Races on files were not looked for, as {problem}.")
        if count := len(self._deselected):
            terminalreporter.write_line(f"mesh-harness: {counted(count, 'multi-rank test')} deselected")
        if self._never_used_nccl():
            terminalreporter.write_line(
                "FAILED: nccl was asked for, but no multi-rank test used it", red=True
            )
