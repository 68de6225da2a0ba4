"""`mesh-harness exec`: any command, with emulated GPUs in all that it starts."""

from typing import Any

import click

from harness.cli import rehearsing
from harness.runtime.caller import Caller
from harness.runtime.command import hub
from harness.runtime.options import Options
from harness.runtime.rehearsal import Rehearsal

_ONLY_FOR_OUR_OWN_RANKS = "backend", "preload", "start_method", "debug_rank", "share_gpu", "device_id"


@click.command(
    "exec",
    context_settings={"allow_interspersed_args": False},
    params=rehearsing.parameters(*_ONLY_FOR_OUR_OWN_RANKS),
)
@click.option("--gpus", type=click.IntRange(1), default=2, metavar="G", help="GPUs on each node. Default 2.")
@click.argument("words", metavar="-- COMMAND [ARGS]...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(words: tuple[str, ...], gpus: int, **settings: Any) -> None:
    """Rehearse a command, under its own launcher, on emulated GPUs.

    It runs once on each node. Exits 1 if a fault was found, 3 if it could not be checked, and otherwise
    as the command did.
    """

    def rehearse(options: Options, caller: Caller) -> Rehearsal:
        return hub.rehearse([*words, *caller.more_words], options, caller)

    rehearsing.carry_out(rehearse, gpus, settings | {"backend": "emulated"}, to_stderr=True)
