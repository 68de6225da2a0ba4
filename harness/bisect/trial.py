"""Run the probe at one revision."""

import contextlib
import json
import os
import shlex
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.bisect.environment import Environment
from harness.bisect.judge import Event, Evidence, combine, in_view_of
from harness.bisect.model import History, Outcome, Step, Tree, Unavailable
from harness.bisect.process import run_logged
from harness.bisect.request import Request

_INJECT = Path(__file__).with_name("inject")
_LOG_TAIL_BYTES = 2**16


@dataclass(frozen=True)
class Trial:
    request: Request
    environment: Environment
    history: History
    scratch: Path

    def step(
        self, revision: str, logs: Path, *, every_run: bool, bad_end: Step | None = None
    ) -> tuple[Step, set[Path]]:
        """Returns the step, and the user's files that it read. `every_run` goes on after a failure."""
        start = time.monotonic()
        log = logs / f"{revision}.log"
        log.write_text("")
        try:
            tree = self.history.prepare(revision, log)
        except Unavailable as error:
            _append(log, f"skip: {error}")
            outcome = Outcome("skip", str(error), "unavailable")
            return Step(revision, outcome, 0, 0, time.monotonic() - start, 0, str(log)), set()

        outcomes: list[Outcome] = []
        inputs: set[Path] = set()
        probe_seconds = 0.0
        for _ in range(self.request.repeat):
            began = time.time()
            evidence, seconds = self._run(tree, log)
            probe_seconds += seconds
            inputs.update(_inputs(evidence, began))
            outcome = self.request.probe.judge(evidence, self.request.pattern)
            if bad_end:
                outcome = in_view_of(outcome, bad_end.outcome)
            outcomes.append(outcome)
            _append(log, *_origins(evidence), f"{outcome.verdict}: {outcome.detail}".removesuffix(": "), "")
            hopeless = outcome.verdict == "skip" and outcome.cause != "other_failure"
            if hopeless or (outcome.verdict == "bad" and not every_run):
                break
        step = Step(
            revision,
            combine(outcomes),
            runs=len(outcomes),
            failures=sum(outcome.verdict == "bad" for outcome in outcomes),
            seconds=time.monotonic() - start,
            probe_seconds=probe_seconds,
            log=str(log),
            torch_pin=tree.torch_pin,
        )
        return step, inputs

    def _run(self, tree: Tree, log: Path) -> tuple[Evidence, float]:
        folder = self.scratch / "run"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        events, stdout = folder / "events", folder / "stdout"
        events.write_text("")
        stdout.write_text("")
        probe, timeout = self.request.probe, self.request.timeout
        command = [self.environment.python, *probe.command(folder)]
        _append(log, f"$ {shlex.join(command)}")

        offset, start = log.stat().st_size, time.monotonic()
        status = run_logged(
            command, log, timeout, _variables(tree, events), stdout if probe.reports_on_stdout else None
        )
        seconds = time.monotonic() - start

        with log.open("rb") as file:
            file.seek(max(offset, log.stat().st_size - _LOG_TAIL_BYTES))
            tail = file.read().decode(errors="replace")
        report = stdout.read_text(errors="replace")
        _append(log, report)
        return Evidence(status, list(_read(events)), tail, report, timeout, sorted(tree.packages)), seconds


def _variables(tree: Tree, events: Path) -> dict[str, str]:
    packages = {name: str(folder.resolve()) for name, folder in tree.packages.items()}
    path = [_INJECT, tree.site, os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "MESH_HARNESS_BISECT": json.dumps({"events": str(events), "packages": packages}),
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry),
        # Bytecode would litter the checkout, and could pass for the next revision's within the same second.
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",  # a probe that is killed has logged all that it printed
        "PY_COLORS": "0",
    }


def _read(events: Path) -> Iterator[Event]:
    for line in events.read_text().splitlines():
        with contextlib.suppress(ValueError):  # cut short by a kill
            yield json.loads(line)


def _inputs(evidence: Evidence, began: float) -> Iterator[Path]:
    """The files that the probe opened, less those that it wrote."""
    for name in {event["file"] for event in evidence.all("opened")}:
        file = Path(name)
        if file.parent.name == "__pycache__":
            file = file.parent.with_name(file.name.partition(".")[0] + ".py")
        with contextlib.suppress(OSError, ValueError):
            if file.stat().st_ctime < began:
                yield file


def _origins(evidence: Evidence) -> list[str]:
    top_level = [event for event in evidence.all("imported") if "." not in event["module"]]
    return ["process {pid} imported {module} from {file}".format(**event) for event in top_level]


def _append(log: Path, *lines: str) -> None:
    with log.open("a", errors="backslashreplace") as file:
        file.writelines(f"{line}\n" for line in lines)
