"""The flags of a crash test."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from harness.crash.trial import CrashTest

PARAMETERS = [
    click.Option(
        ["--crash-test"],
        type=click.Path(path_type=Path, resolve_path=True),
        metavar="FOLDER",
        help="Kill the job at every point of its saves into this new folder, start it again, and compare.",
    ),
    click.Option(["--resume-args"], metavar="WORDS", help="What to add to the command for a restart."),
    click.Option(["--power-loss"], is_flag=True, help="A kill also loses whatever was not synced."),
    click.Option(["--crash-point"], type=click.IntRange(1), metavar="N", help="Try only that kill."),
]


def take(settings: dict[str, Any]) -> CrashTest | None:
    """Removes them from the settings."""
    folder, *others = (settings.pop(parameter.name or "") for parameter in PARAMETERS)
    for parameter, value in zip(PARAMETERS[1:], others, strict=True):
        if value and not folder:
            raise click.UsageError(f"{parameter.opts[0]} needs --crash-test FOLDER")
    words, power_loss, point = others
    try:
        resume_words = tuple(shlex.split(words or ""))
    except ValueError as error:
        raise click.UsageError(f"--resume-args is split as a shell would split it: {error}") from None

    def again(at: int) -> str:
        command, *rest = sys.argv[1:]
        return shlex.join(["mesh-harness", command, *([] if point else ["--crash-point", str(at)]), *rest])

    return CrashTest(folder, resume_words, power_loss, point, again) if folder else None
