"""`mesh-harness run`: a torchrun-style script on local ranks, under the watch."""

import functools
import math
import sys
from pathlib import Path
from typing import Any

import click

from harness._util.errors import BackendUnavailable, NothingAudited, RunError
from harness._util.wording import in_units, name_ranks, rank_table
from harness.runtime import backends
from harness.runtime.api import launch
from harness.runtime.caller import Caller, calling
from harness.runtime.local.launcher import LocalLauncher
from harness.runtime.options import FLAGGED, SWITCH, WORDS, Option, Options
from harness.runtime.outcome import RunOutcome
from harness.runtime.rank.script import run_script


class _Command(Caller):
    def remark(self, text: str) -> None:
        click.echo(text)

    def warn(self, warning: Warning) -> None:
        click.echo(f"Warning: {warning}\n", err=True)


def _parameter(option: Option) -> click.Option:
    kind, flag = option.kind, f"--{option.flag}"
    if kind is SWITCH:
        both = f"{flag.replace('no-', '')}/{flag}" if option.default else flag
        return click.Option([both, option.name], is_flag=True, default=option.default, help=option.help)
    return click.Option(
        [flag, option.name], type=kind.parse, metavar=kind.metavar, multiple=kind is WORDS, help=option.help
    )


@click.command("run", context_settings={"allow_interspersed_args": False}, params=[*map(_parameter, FLAGGED)])
@click.option("-n", "--nproc-per-node", "world_size", type=int, required=True, help="How many ranks.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module's name, as with `python -m`.")
@click.option("--schedules", type=click.IntRange(1), metavar="N", help="Run under N schedules of delays.")
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(
    script: str, arguments: tuple[str, ...], module: bool, schedules: int | None, **settings: Any
) -> None:
    """Run an unchanged torchrun-style script on local ranks, and explain any hang.

    The script calls init_process_group itself. Everything after SCRIPT is passed to it. There is no
    deadline without --timeout. Exits 0 if every rank finished, 1 if not, and 3 if an audit
    saw no optimizer step.
    """
    if not module and not Path(script).is_file():
        raise click.UsageError(f"there is no script {script!r}; for a module, use -m")
    if schedules and settings["schedule"] is not None:
        raise click.UsageError("give --schedules to search or --schedule to replay, not both")
    body = functools.partial(run_script, script, list(arguments), module)
    for schedule in range(1, schedules + 1) if schedules else [None]:
        try:
            options = Options(timeout=math.inf).but(**settings).but(schedule=schedule)
            with calling(_Command()):
                outcome = launch(body, options, LocalLauncher(makes_world=False))
            report, status = (
                outcome.report(),
                3 if outcome.broken or isinstance(outcome.verdict, NothingAudited) else 1,
            )
            for line in _summary(outcome, passed=not report):
                click.echo(line)
        except (ValueError, BackendUnavailable, OSError) as error:
            raise click.UsageError(str(error)) from error
        except RunError as error:
            report, status = str(error), 1
        if report:
            click.echo(report if schedule is None else f"{report}\n\nReplay with --schedule={schedule}")
            sys.exit(status)


def _summary(outcome: RunOutcome, passed: bool) -> list[str]:
    lines, backend = [], backends.named(outcome.backend)
    if passed and outcome.groupless:
        who = (
            "The script"
            if len(outcome.groupless) == outcome.world_size
            else name_ranks(outcome.groupless).capitalize()
        )
        lines.append(f"{who} never made a process group, so nothing distributed was checked.")
        if outcome.backend == "gloo":
            lines.append("If it looked for a GPU and found none, try --backend emulated.")
    if outcome.peak_memory:
        peaks = {rank: [in_units(size)] for rank, size in sorted(outcome.peak_memory.items())}
        lines.append(f"Peak memory allocated on {backend.label}:\n{rank_table(peaks)}")
    return lines
