"""A crash test from its start to its end."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness._util import clock, timing
from harness._util.errors import BackendUnavailable, FileRace, ResumeFault
from harness._util.wording import counted, listed
from harness.crash import NoAnswer, folder, report
from harness.crash.history import History
from harness.crash.judge import MOST_RESTARTS, Judge
from harness.crash.restarts import Rehearse, Restarts, Traced
from harness.crash.states import States
from harness.files import shim
from harness.files.events import Log
from harness.files.report import is_a_cache, shown
from harness.runtime.nodes import Tracing, scratch_folder
from harness.runtime.options import Options
from harness.runtime.rehearsal import Rehearsal
from harness.training.record.folder import read_manifest


@dataclass(frozen=True)
class CrashTest:
    folder: Path  # resolved
    resume_words: tuple[str, ...]
    power_loss: bool
    point: int | None
    again: Callable[[int], str]  # the command that replays a point

    def run(self, rehearse: Rehearse, options: Options) -> Rehearsal:
        self._refuse(options)
        with folder.borrowed(self.folder) as existed, scratch_folder() as scratch:
            record, start = Path(options.record or scratch / "record"), clock.monotonic()
            # A race on a file must not end the run, as it may be what breaks a resume.
            lenient = options.but(record=record, file_races="warn" if options.file_races == "error" else None)
            straight = rehearse(lenient, Traced(Tracing(scratch, self.folder)))
            straight.options, seconds = options, clock.monotonic() - start
            try:
                if straight.exit_status():
                    raise NoAnswer("No kill was tried, as the job must first run well to its end.")
                states = States(History(Log(scratch).read(), self.folder, existed, scratch), self.power_loss)
                _check(states, record, straight)
                # The jobs of `exec` have names, and their processes are not forked from ours.
                libraries = () if straight.jobs[0].name else straight.jobs[0].outcome.libraries
                restarts = Restarts(rehearse, options, states, record, seconds, libraries)
                self._try_kills(states, restarts, straight)
            except NoAnswer as why:
                straight.unanswered.append(str(why))
        for job in straight.jobs:
            job.outcome.remarks = [line for line in job.outcome.remarks if str(scratch) not in line]
            if options.file_races == "error":
                job.outcome.harden("FileRace", FileRace)
        return straight

    def _refuse(self, options: Options) -> None:
        if problem := shim.problem():
            raise BackendUnavailable(f"a crash test must watch the job's files, and {problem}")
        for other in (Path(each).expanduser().resolve() for each in options.node_local):
            if other.is_relative_to(self.folder) or self.folder.is_relative_to(other):
                raise ValueError(
                    f"--crash-test needs a folder that the nodes share, and {other} is node-local"
                )
        for ours in filter(None, [options.record, options.trace]):
            if Path(ours).resolve().is_relative_to(self.folder):
                raise ValueError(f"{ours} would be lost, as --crash-test empties {self.folder}")

    def _try_kills(self, states: States, restarts: Restarts, straight: Rehearsal) -> None:
        points = dict(enumerate(states.kills(), 1))
        if (total := len(points)) < (self.point or 0):
            raise ValueError(f"there is no crash point {self.point}: this job has {total}")
        chosen = {self.point: points[self.point]} if self.point else points
        shown_at = -math.inf

        def progress() -> None:
            nonlocal shown_at
            if clock.monotonic() > shown_at + timing.PROGRESS_EVERY:
                shown_at, done = clock.monotonic(), f"{judge.tried} of {len(chosen)} kills tried"
                so_far = f"{len(judge.failures)} failed, after {counted(restarts.count, 'restart')}"
                print(f"Crash test: {done}, {so_far}.", file=sys.stderr)

        judge = Judge(states, restarts, self.resume_words, progress)
        judge.learn()
        judge.try_all(chosen)
        straight.kills, straight.restarts = judge.tried, restarts.count
        straight.remarks += [
            f"Warning, in a restart: {w}" for w in restarts.warnings if w not in straight.warnings()
        ]
        straight.remarks.append(
            f"Crash test: {straight.kills} of {counted(total, 'possible kill')} tried, by "
            f"{counted(restarts.count, 'restart')} in {restarts.seconds:.1f} s. "
            f"{len(judge.failures) or 'None'} failed."
        )
        if judge.failures:
            straight.fault = ResumeFault(report.words(states, judge.failures, total, self.again))
        if not self.point and (judge.untried or not states.is_complete):
            many = (
                counted(judge.untried, "kill") if states.is_complete else f"More than {judge.untried} kills"
            )
            limit = f"{MOST_RESTARTS} restarts" if states.is_complete else "the states that we can list"
            raise NoAnswer(f"{many} were left untried, past {limit}. Use fewer ranks, or fewer saves.")
        if judge.has_only_one_save():
            raise NoAnswer("--resume-args works only once there is a save, so let the job save twice.")


def _check(states: States, record: Path, straight: Rehearsal) -> None:
    history = states.history
    folder.verify(states)
    if not any(change.data for change in states.changes):
        others = sorted({shown(str(Path(p).parent)) for p in history.written_elsewhere if not is_a_cache(p)})
        hint = f" It does write into {listed(others, limit=3)}." if others else ""
        raise NoAnswer(
            f"The job saves nothing into {shown(str(history.folder))}, so no kill was tried.{hint}"
        )
    if not history.steps:
        raise NoAnswer("The job takes no optimizer step that we can see, so restarts cannot be compared.")
    if sum(job.outcome.stepped for job in straight.jobs) > 1:
        raise NoAnswer("Several jobs of the command train. Give a crash test one at a time.")
    if limit := (read_manifest(record) or {}).get("limit"):
        raise NoAnswer(f"Restarts are compared with a record, which is limited to {limit}. Shorten the job.")
