"""Gives each test its settings, and hands marked tests to whatever runs them."""

import contextlib
import functools
import itertools
import os
import re
import shlex
import sys
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.errors import WrongHardware
from harness.launch.options import Options, surroundings
from harness.plugin import marks, settings

if TYPE_CHECKING:
    from harness.plugin.in_place import InPlace

_BACKENDS = pytest.StashKey[list[str]]()
_REPORTS = pytest.StashKey[list[str]]()
_JOB_TAKEN = "MESH_HARNESS_IN_PLACE"
_REPLAYED_FLAGS = ("--ranks-lazy-groups", "--ranks-device-id", "--ranks-share-gpu")


def _under_torchrun() -> bool:
    """Not if this pytest was merely started by a rank, local or in place, and has its variables."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    taken = os.environ.get(_JOB_TAKEN) == os.environ.get("MASTER_PORT")
    return run_id is not None and not run_id.startswith("mesh-harness") and not taken


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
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
        before = vars(surroundings).copy()
        runs = itertools.count(1)
        surroundings.defaults = lambda: self._options(item, next(runs))
        surroundings.announce = self._announce
        surroundings.placed = functools.partial(self._placed, item)
        surroundings.reported = item.stash.setdefault(_REPORTS, []).append
        if marks.world_size_mark(item) and not self._in_place:
            from harness.plugin.marked import MarkedTest

            MarkedTest(item, self._marked_files).take_over()
        try:
            return (yield)
        finally:
            vars(surroundings).update(before)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        capture: Any = self._config.pluginmanager.getplugin("capturemanager")
        debugging = capture and self._config.getoption("ranks_pdb") is not None and marks.is_multi_rank(item)
        if debugging:
            capture.suspend(in_=True)
            self._config.hook.pytest_enter_pdb(config=self._config, pdb=None)  # stops pytest-timeout
        try:
            return (yield)
        except WrongHardware as error:
            raise pytest.skip.Exception(str(error), _use_item_location=True) from None
        finally:
            if debugging:
                capture.resume()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (amend := getattr(item, "amend_report", None)) is not None:
            amend(report)
        if backends := item.stash.get(_BACKENDS, None):
            vars(report)["ranks_backends"] = sorted(set(backends))  # xdist carries extra attributes over
            if report.failed:
                self._explain(item, report)
            backends.clear()
        return report

    def _options(self, item: pytest.Item, run: int) -> Options:
        options = settings.options(self._config).but(schedule=self._schedule(item))
        if folder := self._config.getoption("ranks_trace"):
            options = options.but(trace=self._file(folder, item, f"-{run}.json"))
        return options

    def _schedule(self, item: pytest.Item) -> int | None:
        schedule: int | None = marks.parameter(item, marks.SCHEDULE)
        return self._config.getoption("ranks_schedule") if schedule is None else schedule

    def _placed(self, item: pytest.Item, backend: str) -> None:
        if backend != "nccl" and item.get_closest_marker("nccl_only"):
            raise WrongHardware("needs NCCL, with a GPU for each rank")
        item.stash.setdefault(_BACKENDS, []).append(backend)

    def _announce(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)
        capture: Any = self._config.pluginmanager.getplugin("capturemanager")
        if text.startswith("Suspected") and capture and capture.is_globally_capturing():
            with capture.global_and_fixture_disabled(), contextlib.suppress(OSError):
                print(f"\n{text}", file=sys.stderr, flush=True)

    def _explain(self, item: pytest.Item, report: pytest.TestReport) -> None:
        flags = [flag for flag in _REPLAYED_FLAGS if self._config.getoption(flag)]
        if (schedule := self._schedule(item)) is not None:
            flags.append(f"--ranks-schedule={schedule}")
        inside_file = item.nodeid.partition("::")[2]
        test = f"{os.path.relpath(item.path, self._config.invocation_params.dir)}::{inside_file}"
        again = f"Again: {shlex.join(['pytest', test, *flags])}"
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("mesh-harness", again)  # type: ignore[union-attr]
        else:
            report.longrepr = f"{report.longrepr}\n\n{again}"
        if (folder := self._config.getoption("ranks_reports")) and item.stash[_REPORTS]:
            text = "\n\n".join([*item.stash[_REPORTS][-1:], again])
            self._file(folder, item, ".txt").write_text(f"{text}\n", encoding="utf-8")

    def _file(self, folder: str, item: pytest.Item, ending: str) -> Path:
        path = self._config.invocation_params.dir / folder
        path.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"[^\w.-]+", "_", item.name)[:100]
        return path / f"{name}-{zlib.crc32(item.nodeid.encode()):08x}{ending}"
