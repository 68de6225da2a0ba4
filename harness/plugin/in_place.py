"""Under `torchrun -m pytest`: the launched processes are the ranks, and all agree on the verdict."""

import contextlib
import os
import random
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from harness._util import clock
from harness._util.errors import BackendUnavailable, WrongHardware
from harness._util.wording import fold, name_ranks
from harness.plugin import fixtures, marked, marks, phases, settings
from harness.plugin.item_caller import CALLER, ItemCaller
from harness.plugin.rank_side import Runner, share_hypothesis_seed
from harness.runtime import backends
from harness.runtime.messages import Failed
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome
from harness.runtime.torchrun.cluster import Cluster
from harness.runtime.torchrun.launcher import TorchrunLauncher


class InPlace(Runner):
    def __init__(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        super().__init__()
        self._config, self._options = config, settings.options(config)
        self._terminal = os.fdopen(os.dup(1), "w")  # a stuck test leaves pytest's capture switched on
        self._cluster = Cluster(
            self._options.backend, self._options.timeout, partial(print, file=self._terminal, flush=True)
        )
        self._last = TorchrunLauncher(self._cluster, last=True)
        self._item: pytest.Item | None = None
        if self._cluster.rank != 0:
            self._keep_quiet()
        self._select(items)
        share_hypothesis_seed(self._cluster.gather(random.getrandbits(32), self._options.timeout)[0])

    def _keep_quiet(self) -> None:
        config: Any = self._config
        if config.pluginmanager.has_plugin("terminalreporter"):
            config.get_terminal_writer()._file = Path(os.devnull).open("w")  # noqa: SIM115
        for plugin in config.pluginmanager.get_plugins():
            if type(plugin).__name__ == "LogXML":
                plugin.logfile = os.devnull
        if given := config._tmp_path_factory._given_basetemp:  # each process would empty it
            config._tmp_path_factory._given_basetemp = given.with_name(
                f"{given.name}-rank{self._cluster.rank}"
            )

    def _select(self, items: list[pytest.Item]) -> None:
        cluster = self._cluster
        chosen = {item.nodeid: item for item in items if self._fits(item)}
        self._config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in chosen])
        try:
            backend = self._last.place(self._options.but(world_size=cluster.size)).backend
        except BackendUnavailable as error:
            backend = f"none ({error})"
        errors = items[0].session.testsfailed if items else 0
        lists, choices, error_counts = zip(
            *cluster.gather((list(chosen), backend, errors), self._options.timeout), strict=True
        )
        if problem := _disagreement(lists, choices, error_counts):
            cluster.end(problem, speaks=cluster.rank == 0)
        items[:] = [chosen[nodeid] for nodeid in lists[0]]
        for item in items:
            try:
                if marks.world_size_mark(item):
                    ItemCaller(item).placed(self._last.place(marked.options_of(item, self._options)))
                elif marks.lacks_nccl(item, backend):
                    raise WrongHardware(marks.NEEDS_NCCL)
            except WrongHardware as error:
                item.add_marker(pytest.mark.skip(reason=str(error)))
            except (BackendUnavailable, TypeError, ValueError) as error:
                raise pytest.UsageError(f"{item.nodeid}: {error}") from None

    def _fits(self, item: pytest.Item) -> bool:
        if not marks.world_size_mark(item):
            return marks.is_multi_rank(item)
        try:
            return bool(marks.size_of(item) == self._cluster.size)
        except ValueError as error:
            raise pytest.UsageError(f"{item.nodeid}: {error}") from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        self._cluster.doing, self._item = item.nodeid, item
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        start, is_marked = clock.now(), marks.world_size_mark(item) is not None
        with self._shared_folder(item):
            outcome = self._run_marked(item, nextitem) if is_marked else self._run_caller(item, nextitem)
        self._log(item, outcome, clock.now() - start, is_marked)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        if self._cluster.must_stop:
            item.session.shouldfail = f"the job ends here: {self._cluster.must_stop}"
            item.session._setupstate.stack.clear()  # their teardowns may wait for ranks that are gone
        return True

    def _run_marked(self, item: pytest.Item, nextitem: pytest.Item | None) -> RunOutcome:
        def body() -> phases.Leavings:
            playing = self._last.round
            assert playing
            leavings = self.run(item, nextitem, playing.agent.fail)
            playing.ensure_world()  # if it skipped in set-up, other ranks may be making the world
            if playing.agent.owns_world():  # no fixture may outlive the group that it could hold
                item.session._setupstate.teardown_exact(None)
            return leavings

        return self._close(item, body, marked.options_of(item, item.stash[CALLER].options()))

    def _run_caller(self, item: pytest.Item, nextitem: pytest.Item | None) -> RunOutcome:
        """A test that calls `ranks.run`. Each call is a round, and a last one compares the verdicts."""
        failures: list[Failed] = []
        size, item.stash[CALLER].launcher = self._cluster.size, TorchrunLauncher(self._cluster)
        leavings = self.run(item, nextitem, failures.append)
        if self._cluster.must_stop:
            return RunOutcome(size, failures=dict.fromkeys(range(size), failures[0]) if failures else {})

        def tell() -> phases.Leavings:
            assert self._last.round
            for failure in failures:
                self._last.round.agent.fail(failure)
            return leavings

        return self._close(
            item, tell, Options(world_size=size, timeout=self._options.timeout, backend=self._options.backend)
        )

    def _close(self, item: pytest.Item, body: Callable[[], object], options: Options) -> RunOutcome:
        try:
            backend = self._last.place(options).backend
        except WrongHardware:  # it was marked to skip, which any backend can do
            backend = "gloo"
        return self._last.launch(body, options, backend, item.stash[CALLER])

    def _ensure_world(self) -> None:
        if self._last.round and self._item:
            self._last.round.ensure_world()
            self._item.stash[CALLER].backends.add(self._last.round.agent.backend.name)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        if self._item:
            node = self._item if pytest.version_tuple >= (8, 1) else self._item.nodeid
            # A session's autouse fixture is where a suite makes its own group, so those go first.
            autouse = fixturedef.argname in request.session._fixturemanager._getautousenames(node)  # type: ignore[arg-type]
            built_in = fixturedef.func.__module__.startswith("_pytest.")
            if not (built_in or (autouse and fixturedef.scope == "session")):
                self._ensure_world()
        before = set(threading.enumerate())
        value = yield
        if self._last.round and fixturedef.scope != "function":  # its threads may outlast the test
            self._last.round.earlier_threads |= set(threading.enumerate()) - before
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        self._ensure_world()

    @contextlib.contextmanager
    def _shared_folder(self, item: pytest.Item) -> Iterator[None]:
        """Inside the checkout, which is what nodes are likeliest to share."""
        if "shared_tmp_path" not in getattr(item, "fixturenames", ()):
            yield
            return
        mine = (
            tempfile.mkdtemp(prefix=".shared-", dir=self._config.rootpath)
            if self._cluster.rank == 0
            else None
        )
        item.stash[fixtures.SHARED_FOLDER] = Path(self._cluster.gather(mine, self._options.timeout)[0])
        try:
            yield
        finally:
            if mine:
                shutil.rmtree(mine, ignore_errors=True)

    def _log(self, item: pytest.Item, outcome: RunOutcome, seconds: float, is_marked: bool) -> None:
        def verdict() -> None:
            __tracebackhide__ = True
            item.stash[CALLER].finished(outcome)
            if phases.is_raised_in_caller(outcome):
                outcome.results()

        def log(step: Callable[[], None], when: Any) -> None:
            call = pytest.CallInfo.from_call(step, when)
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
            if when == "call":
                report.duration = seconds
            item.ihook.pytest_runtest_logreport(report=report)

        phases.pass_on_leavings(item, outcome)
        item._report_sections.clear()  # they come back labelled, with the other ranks'
        log(lambda: None, "setup")
        vars(item)["amend_report"] = lambda report, call: phases.merge_into(
            report, call, outcome, item.config, is_marked
        )
        log(verdict, "call")
        del vars(item)["amend_report"]
        log(lambda: None, "teardown")

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        self._terminal.flush()
        sys.stdout.flush()
        self._cluster.leave(has_reported=self._cluster.rank == 0)
        if self._cluster.must_stop:
            os._exit(1)  # a clean exit would wait for calls that can never finish


def _disagreement(
    lists: tuple[list[str], ...], choices: tuple[str, ...], error_counts: tuple[int, ...]
) -> str | None:
    if len(set(choices)) > 1 or choices[0] not in backends.NAMES:
        sides = "; ".join(
            f"{name_ranks(ranks)}: {choice}" for ranks, choice in fold(dict(enumerate(choices)))
        )
        return f"The ranks have no backend in common. {sides}"
    if any(error_counts) and not all(error_counts):
        failed = [rank for rank, count in enumerate(error_counts) if count]
        return f"Collection failed on {name_ranks(failed)} alone."
    sets = [set(nodeids) for nodeids in lists]
    if disputed := sorted(set.union(*sets) - set.intersection(*sets)):
        lines = [
            f"  {nodeid}: only on {name_ranks(rank for rank, found in enumerate(sets) if nodeid in found)}"
            for nodeid in disputed[:10]
        ]
        return "\n".join(["The ranks collected different tests.", *lines])
    return None
