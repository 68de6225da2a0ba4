"""The `mesh-harness` command. Each subcommand is a module here that defines `command`."""

import logging
from importlib import import_module

import click

from harness import __version__

_SUBCOMMANDS = ["exec", "run", "plan", "check", "diff", "attach", "explain", "bisect"]


class _LazyGroup(click.Group):
    """Imports only the subcommand in use, to keep start-up short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _SUBCOMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUBCOMMANDS:
            return None
        command: click.Command = import_module(f"harness.cli.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
@click.option("--debug", is_flag=True, help="Log what the harness does to stderr.")
def main(debug: bool) -> None:
    """Find the faults of multi-rank PyTorch training on one machine, in seconds.

    Exit status: 0 fine, 1 a check failed, 2 wrong input or usage, 3 no full answer was possible.
    """
    if debug:
        logging.basicConfig(format="%(relativeCreated)6d ms %(name)s: %(message)s")
        logging.getLogger("harness").setLevel(logging.DEBUG)
