"""`mesh-harness attach`: `harness.attach()` with no edit to the script."""

from pathlib import Path

import click

from harness.runtime.rank.script import run_script


@click.command("attach", context_settings={"allow_interspersed_args": False})
@click.option(
    "--after", type=float, default=60, metavar="SECONDS", help="Report after so long without progress."
)
@click.option("--abort", is_flag=True, help="End the job once it is proved that it cannot go on.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module's name, as with `python -m`.")
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(after: float, abort: bool, module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run one rank of a real job, and explain any hang.

    Give it to the job's own launcher: torchrun ... -m harness attach train.py ARGS
    """
    from harness.hangs.live.attach import attach

    if not module and not Path(script).is_file():
        raise click.UsageError(f"there is no script {script!r}; for a module, use -m")
    try:
        attach(after, abort)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    run_script(script, list(arguments), module)
