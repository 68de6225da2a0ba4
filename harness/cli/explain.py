"""`mesh-harness explain`: a hang, from Flight Recorder's dumps."""

import json
import sys
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import track

from harness.hangs.dumps.explanation import explain
from harness.hangs.dumps.folder import read_folder

_STATUSES = {"none": 0, "inconclusive": 3}


@click.command("explain")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(folder: Path, as_json: bool) -> None:
    """Say who waits for whom, from Flight Recorder's dumps.

    FOLDER has a file for each rank, as pickle or JSON, whose name ends in the rank's number. Exits 0 if
    they show no hang, 1 if they show a fault, 2 if there is no dump, and 3 if they give no full answer.
    """
    console = Console(stderr=True)

    def progress(files: list[Any]) -> Any:
        return track(files, "Reading dumps", console=console, transient=True, disable=not console.is_terminal)

    try:
        explanation = explain(read_folder(folder, progress))
    except (ValueError, OSError) as error:
        raise click.UsageError(str(error)) from error
    click.echo(json.dumps(explanation._asdict()) if as_json else explanation.report)
    sys.exit(_STATUSES.get(explanation.verdict, 1))
