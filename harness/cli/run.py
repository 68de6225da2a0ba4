"""`mesh-harness run`: a torchrun-style script on local ranks, under the watch."""

import functools
from pathlib import Path
from typing import Any

import click

from harness.cli import rehearsing
from harness.runtime.api import launch
from harness.runtime.caller import Caller, calling
from harness.runtime.local.launcher import LocalLauncher
from harness.runtime.options import Options
from harness.runtime.rank.script import run_script
from harness.runtime.rehearsal import JobResult, Rehearsal


@click.command("run", context_settings={"allow_interspersed_args": False}, params=rehearsing.parameters())
@click.option("-n", "--nproc-per-node", "ranks", type=int, required=True, help="How many ranks on each node.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module's name, as with `python -m`.")
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(script: str, arguments: tuple[str, ...], module: bool, ranks: int, **settings: Any) -> None:
    """Run an unchanged torchrun-style script on local ranks, and explain any hang.

    The script calls init_process_group itself. Everything after SCRIPT is passed to it. There is no
    deadline without --timeout. Exits 0 if every rank finished, 1 if not, and 3 if something that was
    asked for could not be checked.
    """
    if not module and not Path(script).is_file():
        raise click.UsageError(f"there is no script {script!r}; for a module, use -m")

    def rehearse(options: Options, caller: Caller) -> Rehearsal:
        body = functools.partial(run_script, script, [*arguments, *caller.more_words], module)
        with calling(caller):
            outcome = launch(body, options, LocalLauncher(makes_world=False))
        return Rehearsal(options, [JobResult(outcome, Path(script).name)])

    rehearsing.carry_out(rehearse, ranks, settings, to_stderr=False)
