"""What `run` and `exec` share: their flags, and how a rehearsal ends."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import click

from harness._util.errors import BackendUnavailable, RunError
from harness.cli import crash_options, outcome_file, summary
from harness.crash.restarts import Rehearse
from harness.runtime.caller import Caller
from harness.runtime.options import FLAGGED, SWITCH, Option, Options
from harness.runtime.rehearsal import FAULT, Rehearsal


class _Command(Caller):
    def finished(self, outcome: object) -> None:
        """The summary has its warnings and remarks."""


def _parameter(option: Option) -> click.Option:
    kind, flag = option.kind, f"--{option.flag}"
    if kind is SWITCH:
        both = f"{flag.replace('no-', '')}/{flag}" if option.default else flag
        return click.Option([both, option.name], is_flag=True, default=option.default, help=option.help)
    return click.Option(
        [flag, option.name], type=kind.parse, metavar=kind.metavar, multiple=kind.adds_up, help=option.help
    )


def parameters(*left_out: str) -> list[click.Parameter]:
    file = click.Path(dir_okay=False, writable=True, path_type=Path)
    return [
        *(_parameter(option) for option in FLAGGED if option.name not in left_out),
        click.Option(
            ["--schedules"], type=click.IntRange(1), metavar="N", help="Run under N schedules of delays."
        ),
        click.Option(
            ["--report"], type=file, help="Write the outcome as JSON, or as JUnit XML if it ends in .xml."
        ),
        *crash_options.PARAMETERS,
    ]


@contextlib.contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, BackendUnavailable, OSError) as error:
        raise click.UsageError(str(error)) from error


def carry_out(rehearse: Rehearse, per_node: int, settings: dict[str, Any], to_stderr: bool) -> NoReturn:
    schedules, report = settings.pop("schedules"), settings.pop("report")
    if schedules and settings["schedule"] is not None:
        raise click.UsageError("give --schedules to search or --schedule to replay, not both")
    crash_test = crash_options.take(settings)
    if crash_test and report and report.resolve().is_relative_to(crash_test.folder):
        raise click.UsageError(f"{report} would be lost, as --crash-test empties {crash_test.folder}")
    with _as_usage_errors():
        options = Options(timeout=math.inf).but(world_size=per_node).but(**settings)
        options = options.but(world_size=per_node * options.nodes).for_a_run()
        if report:  # an old one must not pass for this run's
            report.parent.mkdir(parents=True, exist_ok=True)
            report.write_text("")
        for schedule in range(1, schedules + 1) if schedules else [None]:
            try:
                own = options.but(schedule=schedule)
                rehearsal = crash_test.run(rehearse, own) if crash_test else rehearse(own, _Command())
            except RunError as error:
                rehearsal = Rehearsal(options, [], error)
            for warning in rehearsal.warnings():
                click.echo(f"Warning: {warning}\n", err=True)
            click.echo(summary.text(rehearsal), err=to_stderr)
            if status := rehearsal.exit_status():
                if schedule and status == FAULT:
                    click.echo(f"\nReplay with --schedule={schedule}", err=to_stderr)
                break
        if report:
            outcome_file.write(report, rehearsal)
    sys.exit(status)
