"""`mesh-harness diff`: where two recorded runs part."""

import json
import sys

import click

from harness.training.diff import Comparison, compare

_STATUSES = {"identical": 0, "same": 0, "different": 1, "incomplete": 3}


@click.command("diff")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option(
    "--from-step", type=click.IntRange(1), default=1, metavar="N", help="B's first step is step N of A."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(first: str, second: str, from_step: int, as_json: bool) -> None:
    """Find the first step and thing in which two runs differ beyond rounding.

    A and B are folders that `run --record` wrote. Steps count from 1. Exits 0 if the runs agree, 1 if they
    differ, 2 if a record is refused, and 3 if not all of their steps can be compared.
    """
    try:
        comparison = compare(first, second, from_step)
    except (ValueError, OSError) as error:
        raise click.UsageError(str(error)) from error
    click.echo(_as_json(comparison) if as_json else comparison.report)
    sys.exit(_STATUSES[comparison.status])


def _as_json(comparison: Comparison) -> str:
    difference = comparison.difference
    return json.dumps(
        {
            "status": comparison.status,
            "first_step": comparison.first_step,
            "last_same_step": comparison.last_step,
            "difference": difference and {"step": comparison.last_step + 1, **difference._asdict()},
            "message": comparison.report,
        }
    )
