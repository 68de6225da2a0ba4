"""Runs the job: once straight through, and again from each state that no earlier restart speaks for."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from harness._util import clock, frames, timing
from harness._util.errors import Deadlock, RunTimeout
from harness.crash import NoAnswer, folder
from harness.crash.footprint import Footprint, trace
from harness.crash.states import Kill, States
from harness.files.events import Log
from harness.files.report import is_a_cache, shown
from harness.runtime.caller import Caller
from harness.runtime.local.server_pool import CannotServe
from harness.runtime.messages import Failed
from harness.runtime.nodes import Tracing, scratch_folder
from harness.runtime.options import Options
from harness.runtime.rehearsal import Rehearsal
from harness.training import diff

Rehearse = Callable[[Options, Caller], Rehearsal]


class Trouble(Enum):
    FAILS = "does not start again"
    FAILS_LATER = "starts again, and then fails"
    HANGS = "hangs when it is started again"
    DIFFERS = "trains differently from then on"
    FALLS_BACK = "falls back further than its last finished save"


@dataclass(eq=False)
class Restart:
    first_step: int = 0  # of the straight run; one past the last if it found nothing left to do
    trouble: Trouble | None = None
    detail: str = ""
    read: tuple[str, ...] = ()  # in the folder
    footprint: Footprint | None = None


class Traced(Caller):
    def __init__(self, tracing: Tracing, more_words: tuple[str, ...] = ()) -> None:
        self.tracing, self.more_words = tracing, more_words

    def finished(self, outcome: object) -> None:
        """The summary has its warnings and remarks."""


class Restarts:
    def __init__(
        self,
        rehearse: Rehearse,
        options: Options,
        states: States,
        straight: Path,
        seconds: float,
        libraries: tuple[str, ...],
    ) -> None:
        self._rehearse, self._states, self._straight = rehearse, states, straight
        races = {name: "warn" for name in ("stream_races", "file_races") if getattr(options, name) == "error"}
        patience = timing.RESTART_TAKES_TIMES * seconds + timing.RESTART_TAKES_MORE
        self._options = options.but(audit=False, trace="", timeout=min(options.timeout, patience), **races)
        self._known: dict[tuple[tuple[str, ...], Footprint], dict[object, Restart]] = {}
        self._libraries = libraries  # to import once for all restarts
        self._confirmed: set[Trouble | None] = {None}
        self.count, self.seconds = 0, 0.0
        self.warnings: dict[str, None] = {}

    def known(self, kill: Kill, words: tuple[str, ...]) -> Restart | None:
        tree = self._states.tree(kill)
        for (its_words, prints), by_view in self._known.items():
            if its_words == words and (restart := by_view.get(prints.view(tree))):
                return restart
        return None

    def run(self, kill: Kill, words: tuple[str, ...], steps: int | None) -> Restart:
        restart = None
        if self._libraries:
            with contextlib.suppress(CannotServe):
                restart = self._run(kill, words, steps, self._libraries)
        # A library may act otherwise if it is imported early, so each kind of trouble is seen once without.
        if not restart or restart.trouble not in self._confirmed:
            cold = self._run(kill, words, steps, ())
            if not restart or restart.trouble != cold.trouble:
                self._libraries = ()
            self._confirmed.add((restart := cold).trouble)
        assert restart.footprint
        view = restart.footprint.view(self._states.tree(kill))
        self._known.setdefault((words, restart.footprint), {})[view] = restart
        return restart

    def _run(
        self, kill: Kill, words: tuple[str, ...], steps: int | None, preload: tuple[str, ...]
    ) -> Restart:
        history, start = self._states.history, clock.monotonic()
        folder.build(self._states, kill)
        with scratch_folder() as scratch:
            # One step more, as a step is whole only when the next has come.
            caller = Traced(Tracing(scratch, history.folder, steps and steps + 1), words)
            with _silenced(caller, scratch / "output"):
                options = self._options.but(record=scratch / "record", record_steps=steps, preload=preload)
                rehearsal = self._rehearse(options, caller)
            if rehearsal.interrupted:
                raise KeyboardInterrupt
            events = list(Log(scratch).read())
            restart = self._judge(rehearsal, scratch, any(event.kind == "step" for event in events))
        restart.footprint, read = trace(events, history.folder)
        if stale := [path for path in read if path in history.written_elsewhere and not is_a_cache(path)]:
            raise NoAnswer(
                f"A restart reads {shown(stale[0])}, which the job writes as it trains, outside "
                f"{shown(str(history.folder))}. Name a folder that holds all that it saves."
            )
        restart.read = tuple(path for path in read if Path(path).is_relative_to(history.folder))
        self.warnings |= dict.fromkeys(rehearsal.warnings())
        self.count, self.seconds = self.count + 1, self.seconds + clock.monotonic() - start
        return restart

    def _judge(self, rehearsal: Rehearsal, scratch: Path, has_stepped: bool) -> Restart:
        if broken := next((job.outcome.broken for job in rehearsal.jobs if job.outcome.broken), None):
            raise NoAnswer(str(broken))
        if not any(job.outcome.stopped for job in rehearsal.jobs) and (
            rehearsal.found_a_fault() or rehearsal.status
        ):
            errors = [job.outcome.error() for job in rehearsal.at_fault()] or [rehearsal.fault]
            fails = Trouble.FAILS_LATER if has_stepped else Trouble.FAILS
            trouble = Trouble.HANGS if isinstance(errors[0], Deadlock | RunTimeout) else fails
            return Restart(trouble=trouble, detail=_failure(rehearsal, scratch / "output"))
        if not has_stepped:
            return Restart(self._states.history.steps + 1)
        first_step, difference = diff.compare_restart(self._straight, scratch / "record")
        return Restart(first_step or 0, Trouble.DIFFERS if difference else None, difference or "")


@contextlib.contextmanager
def _silenced(caller: Caller, path: Path) -> Iterator[None]:
    with (
        path.open("a", errors="replace") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        caller.output = file.fileno()
        yield


def _failure(rehearsal: Rehearsal, output: Path) -> str:
    for job in rehearsal.at_fault() or [job for job in rehearsal.jobs if job.outcome.own_failures()]:
        if job.outcome.verdict_leads() or not isinstance(cause := job.outcome.causes()[0][1], Failed):
            return job.outcome.report() or ""
        rank = job.outcome.causes()[0][0][0]
        return f"Rank {rank} fails at {frames.place_in_traceback(cause.text)}: {cause.summary}"
    last_lines = output.read_text(errors="replace").splitlines()[-5:]
    return str(rehearsal.fault or "\n".join([f"It exits with {rehearsal.status}.", *last_lines]))
