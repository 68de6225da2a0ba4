"""The caller's side of a test marked `world_size`: it runs on the ranks, and none of it runs here."""

import functools
import pickle
import re
import uuid
from pathlib import Path
from typing import Any

import pytest

from harness.plugin import marks, phases, rank_side
from harness.runtime import api
from harness.runtime.caller import Caller, current
from harness.runtime.local import server_pool
from harness.runtime.local.launcher import LocalLauncher, preloads
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome

_SESSION = pytest.StashKey[str]()
_CANNOT_FORK = pytest.StashKey[server_pool.Pool]()


def options_of(item: pytest.Item, defaults: Options) -> Options:
    mark = marks.world_size_mark(item)
    assert mark is not None
    return defaults.but(**mark.kwargs).but(world_size=marks.size_of(item))


def new_folder(item: pytest.Item) -> Path:
    factory: pytest.TempPathFactory = item.config._tmp_path_factory  # type: ignore[attr-defined]
    return factory.mktemp(re.sub(r"\W", "_", item.name)[:30])


class _CollectingLauncher(LocalLauncher):
    def __init__(self, config: pytest.Config, invocation: rank_side.Invocation) -> None:
        super().__init__()
        self._stash, self._invocation = config.stash, invocation
        self._session = self._stash.setdefault(_SESSION, uuid.uuid4().hex)  # files change between them

    def pack(self, body: object) -> tuple[bytes, dict[str, Any]]:
        return pickle.dumps(body), {}  # the ranks' own pytest imports the modules

    def server(self, options: Options, caller: Caller, pool: server_pool.Pool) -> server_pool.Server:
        """Best is a server that has collected the tests. Failing that, each rank collects for itself."""
        plain = super().server(options, caller, pool)
        if options.start_method == "fork" and _CANNOT_FORK not in self._stash:
            try:
                return pool.derived(
                    rank_side.SERVE, (self._invocation, self._session, preloads(options)), plain
                )
            except server_pool.CannotServe as problem:
                if self._stash.setdefault(_CANNOT_FORK, pool) is pool:  # said once, though two pools find it
                    caller.announce(
                        f"mesh-harness: each rank collects for itself, which is slower: {problem}"
                    )
        return plain


class MarkedTest:
    def __init__(self, item: pytest.Item, marked_files: tuple[str, ...]) -> None:
        self._item, self._marked_files = item, marked_files
        self._outcome: RunOutcome | None = None

    def take_over(self) -> None:
        """Replace the item's own steps. Every plugin's hooks still stand around them."""
        item: Any = self._item
        item.setup = item.teardown = lambda: None
        item.runtest, item.amend_report = self._run, self._amend

    def _run(self) -> None:
        __tracebackhide__ = True
        item, config = self._item, self._item.config
        options = options_of(item, current().options())
        plugins = tuple(
            plugin for plugin in config.invocation_params.plugins or () if isinstance(plugin, str)
        )
        files = self._marked_files if str(item.path) in self._marked_files else (str(item.path),)
        invocation = rank_side.Invocation(
            config.invocation_params.args, plugins, str(config.invocation_params.dir), files
        )
        body = functools.partial(rank_side.run_test, invocation, rank_side.address(item), new_folder(item))
        outcome = self._outcome = api.launch(body, options, _CollectingLauncher(config, invocation))
        phases.pass_on_leavings(item, outcome)
        if phases.is_raised_in_caller(outcome):
            outcome.results()
        phases.fail_as_the_ranks_did(outcome)

    def _amend(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        outcome, self._outcome = self._outcome, None
        if outcome:
            phases.merge_into(report, call, outcome, self._item.config)
