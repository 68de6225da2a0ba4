"""Gives each test its settings, and hands marked tests to whatever runs them."""

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from harness.plugin import marks, settings
from harness.plugin.item_caller import CALLER, ItemCaller
from harness.runtime.caller import calling

if TYPE_CHECKING:
    from harness.plugin.in_place import InPlace

_REPORTS = "mesh-harness-reports"
_JOB_TAKEN = "MESH_HARNESS_IN_PLACE"


def _under_torchrun() -> bool:
    """Not if this pytest was merely started by a rank, local or in place, and has its variables."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    taken = os.environ.get(_JOB_TAKEN) == os.environ.get("MASTER_PORT")
    return run_id is not None and not run_id.startswith("mesh-harness") and not taken


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._debugging = settings.options(config).debug_rank is not None
        self._torchrun = _under_torchrun()
        self._in_place: InPlace | None = None
        self._marked_files: tuple[str, ...] = ()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        has_ranks = self._torchrun and any(map(marks.is_multi_rank, items))
        yield
        self._marked_files = tuple(
            dict.fromkeys(str(item.path) for item in items if marks.world_size_mark(item))
        )
        if has_ranks:
            from harness.plugin.in_place import InPlace

            os.environ[_JOB_TAKEN] = os.environ["MASTER_PORT"]
            self._in_place = InPlace(self._config, items)
            self._config.pluginmanager.register(self._in_place)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        item.stash[CALLER] = ItemCaller(item)
        if marks.world_size_mark(item) and not self._in_place:
            from harness.plugin.marked import MarkedTest

            MarkedTest(item, self._marked_files).take_over()
        with calling(item.stash[CALLER]):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        capture: Any = self._config.pluginmanager.getplugin("capturemanager")
        debugging = capture and self._debugging and marks.is_multi_rank(item)
        if debugging:
            capture.suspend(in_=True)
            self._config.hook.pytest_enter_pdb(config=self._config, pdb=None)  # stops pytest-timeout
        try:
            return (yield)
        finally:
            if debugging:
                capture.resume()

    def pytest_collection_finish(self) -> None:
        # After every conftest, so that it has the last word on a report.
        if not self._config.pluginmanager.has_plugin(_REPORTS):
            self._config.pluginmanager.register(_Reports(self._in_place), _REPORTS)


class _Reports:
    def __init__(self, in_place: "InPlace | None") -> None:
        self._in_place = in_place

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (amend := getattr(item, "amend_report", None)) is not None:
            amend(report, call)
        # In place, a rank's own reports are first merged into the one that is logged.
        if CALLER in item.stash and not (self._in_place and self._in_place.is_running):
            item.stash[CALLER].sign(report)
        return report
