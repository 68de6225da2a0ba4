"""The ranks' own pytest: the user's command line again, but it only collects, and runs what it is told.

No plugin sees the end of its session, so it writes no cache, junit file or summary.
"""

import contextlib
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Generator
from concurrent.futures import Future
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from _pytest.assertion.rewrite import AssertionRewritingHook
from _pytest.runner import runtestprotocol

from harness.plugin import fixtures, phases, settings
from harness.runtime import pickling
from harness.runtime.local import fork_server
from harness.runtime.local.wire import Channel
from harness.runtime.messages import Failed, Ready
from harness.runtime.rank import exiting

SERVE = f"{__name__}:collect_and_serve"

# The caller's pytest distributes, records and debugs. -m and -k stay, because a conftest may read them.
_OVERRIDES: dict[str, Any] = {
    "capture": "no",
    "pyargs": False,
    "lf": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "cacheclear": False,
    "maxfail": 0,
    "continue_on_collection_errors": True,
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "reruns": 0,
    "xmlpath": None,
    "report_log": None,
    "log_file": os.devnull,
    "debug": None,
    "cov_source": [],
    "usepdb": False,
    "trace": False,
}


class Invocation(NamedTuple):
    arguments: tuple[str, ...]
    plugins: tuple[str, ...]
    folder: str
    files: tuple[str, ...]


Address = tuple[str, tuple[str, ...]]


def address(item: pytest.Item) -> Address:
    """Like a node id, but the same whatever was selected and however xdist renames it."""
    inside_file = takewhile(lambda node: not isinstance(node, pytest.File), reversed(item.listchain()))
    return str(item.path), tuple(node.name for node in inside_file)[::-1]


def share_hypothesis_seed(seed: int) -> None:
    """Or each rank would draw its own examples."""
    core: Any = sys.modules.get("hypothesis.core")
    if core and core.global_force_seed is None:
        core.global_force_seed = seed


class Runner:
    """Runs items on a rank, and reports each phase as it ends, before a later one can hang."""

    def __init__(self) -> None:
        self._fail: Callable[[Failed], None] | None = None
        self._unexpected_pass: dict[str, Any] | None = None

    @property
    def is_running(self) -> bool:
        return self._fail is not None

    def run(
        self, item: pytest.Item, nextitem: pytest.Item | None, fail: Callable[[Failed], None]
    ) -> phases.Leavings:
        self._fail, self._unexpected_pass = fail, None
        # Registered last, it is outermost, and so sees each report as the suite's own hooks have left it.
        item.config.pluginmanager.register(listener := _Listener(self._hear))
        try:
            last = runtestprotocol(item, log=False, nextitem=nextitem)[-1]
        finally:
            item.config.pluginmanager.unregister(listener)
            self._fail = None
        return phases.Leavings([], list(last.sections), list(item.user_properties), self._unexpected_pass)

    def _hear(self, item: pytest.Item, error: BaseException | None, report: pytest.TestReport) -> None:
        assert self._fail
        if failure := phases.failure_in(report, error, item.config):
            self._fail(failure)
        elif report.failed or hasattr(report, "wasxfail"):
            self._unexpected_pass = phases.serialised(report, item.config)


class _Listener:
    def __init__(self, hear: Callable[[pytest.Item, BaseException | None, pytest.TestReport], None]) -> None:
        self._hear, self._pid = hear, os.getpid()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo.value if call.excinfo else None
        if os.getpid() != self._pid:
            exiting.end_forked_child(error)
        report = yield
        self._hear(item, error, report)
        return report


class _RankSide(Runner):
    def __init__(self, files: tuple[str, ...], then: Callable[["_RankSide"], None]) -> None:
        super().__init__()
        self.__name__ = settings.RANK_SIDE
        self._files, self._then = files, then
        self._items: dict[Address, pytest.Item] = {}
        self._problems: list[str] = []
        self._warnings: list[tuple[str, bytes, str, int]] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        vars(early_config.known_args_namespace).update(_OVERRIDES)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OVERRIDES)
        config.option.basetemp = None  # pytest would empty it
        config.args[:] = self._files
        return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # the caller's timer covers the ranks

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._problems.append(report.longreprtext)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[address(item)] = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._then(self)
        manager = session.config.pluginmanager
        for plugin in manager.get_plugins():
            if hasattr(plugin, "pytest_sessionfinish") or hasattr(plugin, "pytest_unconfigure"):
                manager.unregister(plugin)
        return True

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        from harness.runtime.rank import agent

        if agent.current and call.excinfo:
            agent.current.post_mortem(call.excinfo.value)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            found = warning_message
            self._warnings.append(
                (str(found.message), pickling.dumps(found.category), found.filename, found.lineno)
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        from harness.runtime.rank import agent

        assert agent.current
        self._leavings = self.run(item, None, agent.current.fail)
        return True

    def run_at(self, where: Address, folder: Path) -> phases.Leavings:
        if (item := self._items.get(where)) is None:
            raise LookupError(
                f"the ranks did not collect {'::'.join(where[1])} from {where[0]}. "
                "A test's parameters must be the same each time that it is collected.\n"
                + "\n".join(self._problems)
            )
        own, item.stash[fixtures.SHARED_FOLDER] = folder / f"rank{os.environ['RANK']}", folder / "shared"
        for path in own, folder / "shared":
            path.mkdir(exist_ok=True)
        item.session.items = [item]  # a session's fixture may look at what is to run
        item.config._tmp_path_factory._basetemp = own  # type: ignore[attr-defined]
        share_hypothesis_seed(zlib.crc32(os.fsencode(folder)))
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return self._leavings._replace(warnings=self._warnings)


_collected: _RankSide | None = None


def _collect(invocation: Invocation, then: Callable[[_RankSide], None]) -> None:
    folder = Path.cwd()
    os.chdir(invocation.folder)

    def go_on(side: _RankSide) -> None:
        os.chdir(folder)
        then(side)

    # The fork server's imports come before this pytest, which is no fault of the suite's.
    AssertionRewritingHook._warn_already_imported = lambda *_: None  # type: ignore[method-assign]
    pytest.main(list(invocation.arguments), plugins=[_RankSide(invocation.files, go_on), *invocation.plugins])


def collect_and_serve(channel: Channel, key: tuple[Any, ...]) -> None:
    """Become a fork server whose ranks start with the tests already collected."""

    def serve(side: _RankSide) -> None:
        global _collected
        _collected = side
        if problem := fork_server.unsafe_to_fork():
            channel.send(Ready(f"collecting the tests {problem}"))
        else:
            fork_server.serve(channel)
        os._exit(0)

    _collect(key[0], serve)


def run_test(invocation: Invocation, where: Address, folder: Path) -> phases.Leavings:
    """A rank's body."""
    if _collected:
        return _collected.run_at(where, folder)
    return _collect_here(invocation._replace(files=(where[0],)), where, folder)


def _collect_here(invocation: Invocation, where: Address, folder: Path) -> phases.Leavings:
    result: Future[phases.Leavings] = Future()
    output = sys.stdout

    def run(side: _RankSide) -> None:
        try:
            with contextlib.redirect_stdout(output):
                result.set_result(side.run_at(where, folder))
        except BaseException as error:
            result.set_exception(error)

    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):  # pytest's own header
        _collect(invocation, run)
    if not result.done():
        raise RuntimeError("pytest stopped on this rank before it had collected the tests")
    return result.result()
