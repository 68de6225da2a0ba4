"""Makes docs/reference.md from the code: `python -m tests.support.reference` rewrites it."""

import inspect
from pathlib import Path

import click
from _pytest.config.argparsing import Parser

import harness
from harness.cli import main
from harness.plugin import settings
from harness.runtime.options import FLAGGED, OPTIONS
from harness.training.rules import RULES

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
STATUSES = [
    (0, "No fault was found."),
    (1, "A fault was found."),
    (2, "The input or the usage is wrong."),
    (3, "No full answer was possible. The output says why."),
]


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def commands():
    top = click.Context(main, info_name="mesh-harness")
    shared = None
    for name in sorted(main.list_commands(top), key=lambda name: name not in ("exec", "run")):
        command = main.get_command(top, name)
        context = click.Context(command, top, name)
        rows = [row for each in command.params if (row := each.get_help_record(context)) and row[1]]
        yield f"### `{name}`"
        yield f"```\n{' '.join([context.command_path, *command.collect_usage_pieces(context)])}\n```"
        yield inspect.cleandoc(command.help).replace("\b\n", "")
        if name == "run":
            yield "It has the options of `exec`, except `--gpus`, and these:"
            rows = [row for row in rows if row not in shared]
        shared = shared or rows
        if rows:
            yield table(["Option", "Meaning"], [(f"`{flag}`", " ".join(text.split())) for flag, text in rows])


def keywords():
    for option in OPTIONS:
        flag = f"`--ranks-{option.flag}`" if option in FLAGGED else ""
        yield (
            f"`{option.name}`",
            flag,
            "" if option.default in (None, ()) else f"`{option.default}`",
            option.help,
        )


def other_flags():
    settings.pytest_addoption(parser := Parser(_ispytest=True))
    settings.add_subject_unless_taken(parser)
    known = {f"--ranks-{option.flag}" for option in FLAGGED}
    flags = {each.names()[0]: each.attrs()["help"] for each in parser.getgroup("ranks").options}
    yield from ((f"`{flag}`", text) for flag, text in flags.items() if flag not in known)
    for key, (text, *_) in parser._inidict.items():
        if f"--{key.replace('_', '-')}" not in flags:
            yield f"`{key}`, in the ini file", text


def names(are_errors):
    for name in harness.__all__:
        value = getattr(harness, name)
        if are_errors == (inspect.isclass(value) and issubclass(value, Exception)):
            kind = [f"`{value.__base__.__name__}`"] if are_errors else []
            yield f"`{name}`", *kind, " ".join(inspect.getdoc(value).partition("\n\n")[0].split())


def page():
    parts = [
        "# Reference",
        "This page is made from the code, by `python -m tests.support.reference`.",
        "## Exit status",
        table(["Status", "Meaning"], STATUSES),
        "Where it finds nothing, `exec` passes the command's own status on.",
        "## Commands",
        *commands(),
        "## Settings",
        "Each is a keyword of `harness.run`, `ranks.run` and the `world_size` marker. The flags are\n"
        "pytest's. In the ini file, `--ranks-gpu-memory` is `ranks_gpu_memory`, and so on.",
        table(["Keyword", "Flag", "Default", "Meaning"], keywords()),
        table(["Only under pytest", "Meaning"], other_flags()),
        "## Functions and classes",
        table(["In `harness`", "What it does"], names(are_errors=False)),
        "## Errors",
        table(["In `harness`", "Kind", "Meaning"], names(are_errors=True)),
        "## Rules of the audit",
        table(["Rule", "What must hold"], [(f"`{name}`", text) for name, text in RULES.items()]),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
