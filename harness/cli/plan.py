"""`mesh-harness plan`: show the mesh that a config asks for."""

import json

import click

from harness.cli.config_options import config_options, describe, print_warnings
from harness.composer.config.model import Config
from harness.mesh.picture import draw


@click.command("plan")
@config_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every rank in it.")
def command(config: Config, path: str, as_json: bool) -> None:
    """Show the mesh that a config asks for.

    CONFIG is a Composer or llm-foundry file, in YAML or JSON. Each KEY=VALUE overrides one of its
    settings. Warnings, on stderr, say where Composer would do otherwise. No ranks are started.

    \b
    Examples:
      mesh-harness plan train.yaml --world-size 64
      mesh-harness plan train.yaml --world-size 64 fsdp_config.data_parallel_replicate_degree=8
    """
    click.echo(_as_json(config) if as_json else f"{describe(config, path)}\n\n{draw(config.plan)}")
    print_warnings(config)


def _as_json(config: Config) -> str:
    return json.dumps(
        {
            "names": config.plan.names,
            "shape": config.plan.shape,
            "ranks": config.plan.ranks,
            "world_size": config.plan.world_size,
            "block": config.block,
            "fsdp_version": config.fsdp_version,
            "warnings": config.warnings,
        }
    )
