"""Put the parts together for a whole search or a single step, and clear up after it."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness.bisect import report
from harness.bisect.commits import Commits
from harness.bisect.environment import survey
from harness.bisect.journal import open_journal
from harness.bisect.model import BisectError, History, Result, Step
from harness.bisect.releases import Releases
from harness.bisect.request import DEFAULT_PACKAGE, Request
from harness.bisect.search import search, start_walk
from harness.bisect.trial import Trial

Progress = Callable[[str], None]  # takes text with its own line ends


def find_change(request: Request, good: str, bad: str, progress: Progress, *, fresh: bool = False) -> Result:
    with _open_trial(request) as trial:
        history = trial.history
        good, bad = history.resolve(good), history.resolve(bad)
        walk = start_walk(history, good, bad, fixed=request.fixed)
        with open_journal(request.logs, request.identity(trial.environment, [good, bad])) as journal:
            progress(f"Logs: {journal.folder}\n")
            if fresh:
                journal.finish()
            elif changed := journal.resume():
                progress(f"Starting afresh, because {changed[0]} has changed.\n")

            def test(revision: str, place: str, *, every_run: bool, bad_end: Step | None) -> Step:
                progress(report.step_start(revision, place))
                step = journal.get(revision)
                if step is None:
                    step, inputs = trial.step(revision, journal.folder, every_run=every_run, bad_end=bad_end)
                    if step.outcome.cause != "unavailable":  # the index may be back by the next try
                        journal.add(step, inputs)
                progress(report.step_end(step))
                return step

            result = search(history, walk, good, bad, test, fixed=request.fixed)
            notes = [f"{file} changed during the search." for file in journal.changed_inputs()]
            journal.finish()
            return replace(result, notes=notes, torch=trial.environment.torch)


def single_step(request: Request, at: str | None) -> Step:
    """Test one revision. With no `at`, the commit that the repository is on."""
    with _open_trial(request) as trial:
        history = trial.history
        revision = (
            history.current() if at is None and isinstance(history, Commits) else history.resolve(at or "")
        )
        with open_journal(request.logs, request.identity(trial.environment, [revision])) as journal:
            return trial.step(revision, journal.folder, every_run=False)[0]


@contextmanager
def _open_trial(request: Request) -> Iterator[Trial]:
    environment = survey(request.python or sys.executable)
    if request.probe.module not in environment.tools:
        raise BisectError(
            f"The probe needs {request.probe.distribution}, which {environment.python} does not have."
        )
    with tempfile.TemporaryDirectory(prefix="mesh-harness-bisect-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        history: History
        if request.repo is not None:
            history = Commits(request.repo, request.packages, request.probe.files(), scratch)
        elif len(request.packages) > 1:
            raise BisectError("Releases are searched for one --package at a time.")
        else:
            history = Releases(next(iter(request.packages), DEFAULT_PACKAGE), environment, scratch)
        yield Trial(request, environment, history, scratch)
