"""`mesh-harness check`: try a config on real ranks."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator

import click
from rich.console import Console

from harness._util.errors import BackendUnavailable
from harness.cli.config_options import InputError, config_options, describe, print_warnings
from harness.composer.config.model import Config
from harness.composer.subjects import SUBJECTS, composer_is_installed
from harness.runtime import backends
from harness.runtime.limits import max_ranks


@click.command("check")
@config_options
@click.option(
    "--subject",
    type=click.Choice(list(SUBJECTS)),
    help="What runs the config. Default: composer if it is installed, else reference (plain torch).",
)
@click.option(
    "--max-ranks",
    "limit",
    type=click.IntRange(min=1),
    metavar="N",
    help="Scale a world larger than this down. Default: 8, or 24 for three axes.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=120,
    metavar="SECONDS",
    help="The deadline for each launch of ranks. Default: 120.",
)
@click.option(
    "--backend",
    type=click.Choice(["auto", *backends.NAMES]),
    default="auto",
    help="Default: NCCL if there are enough GPUs, else emulated ones if the config needs CUDA, else gloo.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    config: Config,
    path: str,
    subject: str | None,
    limit: int | None,
    timeout: float,
    backend: str,
    as_json: bool,
) -> None:
    """Find out whether a config will really train.

    Runs CONFIG's mesh and settings with a toy model on real ranks, through four stages: mesh, warm
    groups, training and a checkpoint round trip. A large world runs as a small one with the same
    axes, and is simulated at full size. Each KEY=VALUE overrides one of the file's settings.

    Exit status: 0 every stage passed, 1 one failed, 2 wrong input, 3 one could not be tried.

    \b
    Examples:
      mesh-harness check train.yaml --world-size 64
      mesh-harness check train.yaml --subject composer-patched
    """
    try:
        max_ranks()
    except ValueError as error:
        raise InputError(str(error)) from None
    reason = "given"
    if subject is None:
        installed = composer_is_installed()
        subject = "composer" if installed else "reference"
        reason = "Composer is installed" if installed else "Composer is not installed"
    click.echo(f"{describe(config, path)}\nSubject     {subject} ({reason})\n", err=as_json)
    print_warnings(config)

    with contextlib.redirect_stdout(sys.stderr):  # whatever the ranks print is no result
        with _progress("importing torch"):
            from harness.composer.check.stages import check_config
        try:
            report = check_config(config, subject, _progress, limit, timeout, backend)
        except BackendUnavailable as error:
            raise InputError(str(error)) from None
    asked = {
        "names": config.plan.names,
        "shape": config.plan.shape,
        "world_size": config.plan.world_size,
        "fsdp_version": config.fsdp_version,
        "warnings": config.warnings,
    }
    click.echo(err=True)
    click.echo(json.dumps(asked | report.as_json()) if as_json else str(report))
    sys.exit(report.exit_status)


@contextlib.contextmanager
def _progress(doing: str) -> Iterator[None]:
    console, began = Console(stderr=True), time.monotonic()
    if not console.is_terminal:
        click.echo(f"{doing} ...", err=True)
        yield
        return
    with console.status(doing):
        yield
    click.echo(f"{doing}: {time.monotonic() - began:.1f} s", err=True)
