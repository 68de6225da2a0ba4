"""`mesh-harness run`: a torchrun-style script on local ranks, under the watch."""

import functools
import math
import pickle
import sys
from pathlib import Path
from typing import Any

import click

from harness.errors import BackendUnavailable, RunError
from harness.launch.api import launch
from harness.launch.options import BACKENDS, START_METHODS, Options
from harness.launch.script import run_script


@click.command(name="run", context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--nproc-per-node",
    "world_size",
    type=click.IntRange(1),
    required=True,
    metavar="N",
    help="How many ranks.",
)
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module's name, as with `python -m`.")
@click.option("--timeout", type=float, default=math.inf, metavar="SECONDS", help="Default: no deadline.")
@click.option("--lazy-groups", is_flag=True, help="Make gloo block at a group's first use, as NCCL does.")
@click.option("--watch/--no-watch", default=True, help="Look for deadlocks and mismatches. Default: on.")
@click.option("--schedules", type=click.IntRange(1), metavar="N", help="Run under N schedules of delays.")
@click.option("--schedule", type=click.IntRange(0), metavar="SEED", help="Replay one schedule of delays.")
@click.option("--trace", type=click.Path(dir_okay=False), help="Write a Chrome trace to this file.")
@click.option("--preload", multiple=True, metavar="MODULE", help="Import this once, not on every rank.")
@click.option(
    "--backend", type=click.Choice(BACKENDS), help="Whether the ranks are lent GPUs. Default: auto."
)
@click.option(
    "--start-method",
    type=click.Choice(START_METHODS),
    help="spawn starts slower than fork, but gives each rank its own hash seed, as torchrun does.",
)
@click.option("--share-gpu", is_flag=True, help="Experimental: let ranks share GPUs.")
@click.option(
    "--pdb", "debug_rank", type=click.IntRange(0), metavar="RANK", help="Give this rank the terminal."
)
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(
    script: str, arguments: tuple[str, ...], module: bool, schedules: int | None, **settings: Any
) -> None:
    """Run an unchanged torchrun-style script on local ranks, and explain any hang.

    The script calls init_process_group itself. Everything after SCRIPT is passed to it.
    Exits 0 if every rank finished, 1 if not.
    """
    if not module and not Path(script).is_file():
        raise click.UsageError(f"there is no script {script!r}; for a module, use -m")
    if schedules and settings["schedule"] is not None:
        raise click.UsageError("give --schedules to search or --schedule to replay, not both")
    body = pickle.dumps(functools.partial(run_script, script, list(arguments), module))
    for schedule in range(1, schedules + 1) if schedules else [None]:
        try:
            options = Options().but(**settings).but(schedule=schedule)
            report = launch(body, options, makes_world=False).report()
        except (ValueError, BackendUnavailable, OSError) as error:
            raise click.UsageError(str(error)) from error
        except RunError as error:
            report = str(error)
        if report:
            click.echo(report if schedule is None else f"{report}\n\nReplay with --schedule={schedule}")
            sys.exit(1)
