"""`mesh-harness bisect`."""

import json
import math
import re
import signal
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import click

from harness._util import timing
from harness.bisect import report
from harness.bisect.journal import default_home
from harness.bisect.model import BisectError
from harness.bisect.probe import ConfigProbe, Probe, PytestProbe
from harness.bisect.request import Request
from harness.bisect.search import side_of
from harness.bisect.session import find_change, single_step

_SEARCH_STATUS = {"found": 0, "wrong_ends": 2, "wrong_probe": 2}
_WRONG_INPUT, _NO_FULL_ANSWER, _INTERRUPTED = 2, 3, 130
_STEP_STATUS = {"old": 0, "new": 1, "skip": 125}
_STOP_GIT_BISECT = 128


class _Command(click.Command):
    """`git bisect run` takes most statuses below 128 for "bad", so no error of --step may exit with one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_step = "--step" in args[: args.index("--") if "--" in args else None]
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if not is_step:
                raise
            error.show()
            ctx.exit(_STOP_GIT_BISECT)

    def invoke(self, ctx: click.Context) -> None:
        is_step = ctx.params["step"]
        for number in (signal.SIGTERM, signal.SIGHUP):  # clear up as after Ctrl-C, unless under nohup
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                ctx.call_on_close(partial(signal.signal, number, signal.SIG_DFL))
        try:
            status = super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("\nInterrupted." + ("" if is_step else " Run the same command to resume."), err=True)
            status = _INTERRUPTED
        except BisectError as error:
            click.echo(f"Error: {error}", err=True)
            status = _STOP_GIT_BISECT if is_step else _WRONG_INPUT
        except Exception:
            traceback.print_exc()
            status = _STOP_GIT_BISECT if is_step else _NO_FULL_ANSWER
        ctx.exit(status)


def _check_pattern(ctx: click.Context, param: click.Parameter, pattern: str | None) -> str | None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}") from error
    return pattern


def _check_timeout(ctx: click.Context, param: click.Parameter, seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise click.BadParameter("must be a finite number of seconds above 0")
    return seconds


@click.command("bisect", cls=_Command, short_help="Find the commit or release that broke a test.")
@click.option("--good", metavar="REV", help="A revision where the probe passes.")
@click.option("--bad", metavar="REV", help="A revision where the probe fails.")
@click.option(
    "--repo",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Search this repository's commits, not releases. It is only read.",
)
@click.option(
    "--package",
    "packages",
    metavar="NAME",
    multiple=True,
    help="The package to search. Default: mosaicml, or with --repo every package in it.",
)
@click.option("--fixed", is_flag=True, help="Find the first fixed revision. --bad is then the older one.")
@click.option(
    "--match",
    "pattern",
    metavar="REGEX",
    callback=_check_pattern,
    help="Count only failures whose error matches. Others skip the revision.",
)
@click.option(
    "--repeat",
    metavar="N",
    type=click.IntRange(min=1),
    default=1,
    help="Run the probe up to N times a revision. One failure makes it bad.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    default=timing.PROBE,
    show_default=True,
    callback=_check_timeout,
    help="A run that takes longer has hung, which is bad.",
)
@click.option("--python", metavar="PATH", help="Run the probe in this interpreter or virtual environment.")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Use `mesh-harness check` on this file as the probe.",
)
@click.option("--world-size", metavar="N", type=click.IntRange(min=1), help="With --config: passed to check.")
@click.option("--subject", metavar="NAME", help="With --config: passed to check. Default: composer.")
@click.option("--fsdp-version", type=click.Choice(["1", "2"]), help="With --config: passed to check.")
@click.option("--step", is_flag=True, help="Test one revision and exit 0, 1 or 125, for `git bisect run`.")
@click.option("--at", metavar="REV", help="With --step: the revision. Default: the checked-out commit.")
@click.option("--fresh", is_flag=True, help="Do not resume an interrupted search.")
@click.option(
    "--logs",
    type=click.Path(file_okay=False, path_type=Path),
    default=default_home,
    help="Where logs go. Default: ~/.cache/mesh-harness/bisect.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.argument("pytest_args", nargs=-1, metavar="-- PYTEST_ARGS...")
def command(
    good: str | None,
    bad: str | None,
    step: bool,
    at: str | None,
    fresh: bool,
    as_json: bool,
    pytest_args: tuple[str, ...],
    config: Path | None,
    world_size: int | None,
    subject: str | None,
    fsdp_version: str | None,
    **settings: Any,
) -> int:
    """Find the commit or release that broke a test. The probe is any pytest selection, or a config.

    \b
      mesh-harness bisect --good 0.23.5 --bad 0.27.0 -- tests/test_mesh.py
      mesh-harness bisect --repo ../composer --good v0.24.0 --bad v0.25.0 -- tests/test_mesh.py
      git bisect run mesh-harness bisect --step -- ../test_mesh.py

    Exit status: 0 found, 2 wrong input (the ends or the probe included), 3 no full answer.
    """
    probe = _choose_probe(pytest_args, config, world_size, subject, fsdp_version)
    if step:
        if good or bad:
            raise BisectError("--step tests one revision. Name it with --at, not --good or --bad.")
        if at is None:
            settings["repo"] = settings["repo"] or Path()
        return _step(Request(probe, **settings), at, as_json)
    if at is not None:
        raise BisectError("--at goes with --step.")
    if not good or not bad:
        raise BisectError("Give both --good and --bad.")
    return _search(Request(probe, **settings), good, bad, fresh, as_json)


def _choose_probe(
    pytest_args: tuple[str, ...],
    config: Path | None,
    world_size: int | None,
    subject: str | None,
    fsdp_version: str | None,
) -> Probe:
    if bool(pytest_args) == bool(config):
        raise BisectError("Give one probe: either pytest's arguments after --, or --config FILE.")
    if config:
        return ConfigProbe(config, subject or "composer", world_size, fsdp_version)
    if world_size or subject or fsdp_version:
        raise BisectError(
            "--world-size, --subject and --fsdp-version go with --config. pytest's options follow --."
        )
    return PytestProbe(pytest_args)


def _search(request: Request, good: str, bad: str, fresh: bool, as_json: bool) -> int:
    result = find_change(request, good, bad, lambda text: click.echo(text, nl=False, err=True), fresh=fresh)
    click.echo(err=True)
    if as_json:
        click.echo(json.dumps(report.result_json(result, request.again), indent=2))
    else:
        click.echo(report.result_text(result, request.again))
    return _SEARCH_STATUS.get(result.status, _NO_FULL_ANSWER)


def _step(request: Request, at: str | None, as_json: bool) -> int:
    step = single_step(request, at)
    click.echo(json.dumps(report.step_json(step), indent=2) if as_json else report.step_text(step))
    return _STEP_STATUS[side_of(step, fixed=request.fixed)]
