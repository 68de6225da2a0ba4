"""The arguments of every command that reads a config."""

import functools
from collections.abc import Callable
from typing import Any

import click

from harness.composer.config.model import Config
from harness.composer.config.reader import read_config
from harness.mesh.plan import PlanError

_PARAMETERS = [
    click.argument("path", metavar="CONFIG", type=click.Path()),
    click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1),
    click.option(
        "--world-size",
        type=int,
        metavar="N",
        help="The number of ranks. Default: the file's compute.gpus or gpu_num, else what its mesh needs.",
    ),
    click.option(
        "--block",
        metavar="KEY",
        help="The FSDP block to read if there are several, such as parallelism_config.fsdp.",
    ),
    click.option(
        "--fsdp-version",
        type=click.IntRange(1, 2),
        metavar="1|2",
        help="Default: FSDP_VERSION, else 2 for a grid of ranks or an fsdp2 block, else 1.",
    ),
]


class InputError(click.ClickException):
    exit_code = 2


def config_options(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command CONFIG, its overrides and its options. The function gets `config` and `path`."""

    @functools.wraps(function)
    def with_config(
        path: str,
        overrides: tuple[str, ...],
        world_size: int | None,
        block: str | None,
        fsdp_version: int | None,
        **options: Any,
    ) -> None:
        try:
            config = read_config(
                path, world_size, overrides=overrides, block=block, fsdp_version=fsdp_version
            )
        except PlanError as error:
            raise InputError(str(error)) from None
        function(config=config, path=path, **options)

    command: Callable[..., None] = with_config
    for parameter in reversed(_PARAMETERS):
        command = parameter(command)
    return command


def describe(config: Config, path: str) -> str:
    """What was read, and why each default was chosen."""
    blocks = config.block + (f", {config.tp_block}" if config.tp_block else "")
    return (
        f"Config      {click.format_filename(path)} ({blocks})\n"
        f"Mesh        {config.plan}\n"
        f"World size  {config.plan.world_size} ({config.world_size_reason})\n"
        f"FSDP        version {config.fsdp_version} ({config.fsdp_version_reason})"
    )


def print_warnings(config: Config) -> None:
    for warning in config.warnings:
        click.echo(f"Warning: {warning}", err=True)
