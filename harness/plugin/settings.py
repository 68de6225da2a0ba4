"""The plugin's flags and ini settings. Those of a run come from `runtime.options`."""

from typing import Any, Literal

import pytest

from harness.runtime.options import FLAGGED, SWITCH, Option, Options

RANK_SIDE = "mesh-harness-rank-side"  # the plugin that is there only in the ranks' own pytest
_SUBJECTS = "The implementation under test: reference, composer or composer-patched. Default: all."


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ranks", "multi-rank tests (mesh-harness)").addoption
    for option in FLAGGED:
        flag, kind, text = f"--ranks-{option.flag}", option.kind, option.help
        if kind is SWITCH:
            add(flag, action="store_true", help=f"Do not: {text}" if option.default else text)
        else:
            metavar, action = "DIR" if kind.per_run else kind.metavar, "append" if kind.adds_up else "store"
            add(flag, action=action, type=kind.parse, metavar=metavar, help=text)
        ini_type: Literal["bool", "args", "string"] = "args" if kind.adds_up else "string"
        if kind is SWITCH:
            ini_type = "bool"
        parser.addini(_key(option), text, ini_type)
    strict = "Under auto, stop if there is an NVIDIA device that torch cannot use."
    add("--ranks-strict-gpu", action="store_true", help=strict)
    parser.addini("ranks_strict_gpu", strict, type="bool", default=False)
    add(
        "--ranks-schedules",
        type=int,
        metavar="N",
        help="Run each multi-rank test under N schedules of delays.",
    )
    add("--ranks-reports", metavar="DIR", help="Also write each failed test's hang report into this folder.")
    parser.addini("ranks_subject", _SUBJECTS, type="args")
    parser.addini(
        "ranks_marker", "false leaves the world_size marker to the suite.", type="bool", default=True
    )


def add_subject_unless_taken(parser: Any) -> None:
    """It is our one flag with no prefix, so it comes after the suite's own."""
    options = [option for group in (*parser._groups, parser._anonymous) for option in group.options]
    if not any("--subject" in option.names() or option.dest == "subject" for option in options):
        parser.getgroup("ranks").addoption(
            "--subject", action="append", default=[], metavar="NAME", help=_SUBJECTS
        )


def _key(option: Option) -> str:
    return f"ranks_{option.flag.replace('-', '_')}"


def _value(config: pytest.Config, option: Option) -> Any:
    # Until the conftests are imported, `config.option` holds only defaults.
    given = getattr(config.option, _key(option), None)
    if given is None or given is False:
        given = getattr(config.known_args_namespace, _key(option))
    in_file = config.getini(_key(option))
    if option.kind is SWITCH:
        return option.default != bool(given or in_file)
    if option.kind.adds_up:
        return [*in_file, *(given or ())]
    return option.kind.parse(in_file) if given is None and in_file else given


def options(config: pytest.Config) -> Options:
    try:
        return Options().but(**{option.name: _value(config, option) for option in FLAGGED})
    except ValueError as error:
        raise pytest.UsageError(f"mesh-harness: {error}") from None


def flags_for(options: Options) -> list[str]:
    """The flags that give the same run again."""
    flags = []
    for option in FLAGGED:
        if option.replayed and (value := getattr(options, option.name)) != option.default:
            endings = [""] if option.kind is SWITCH else [f"={each}" for each in _listed(value)]
            flags += [f"--ranks-{option.flag}{ending}" for ending in endings]
    return flags


def _listed(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def schedules(config: pytest.Config) -> list[int]:
    if (replayed := options(config).schedule) is not None:
        return [replayed]
    return list(range(1, (config.getoption("ranks_schedules") or 0) + 1))


def check(config: pytest.Config) -> None:
    if options(config).debug_rank is not None and config.getoption("numprocesses", None):
        raise pytest.UsageError(
            "mesh-harness: --ranks-pdb needs the terminal, so it cannot be used with xdist's -n"
        )
    if (count := config.getoption("ranks_schedules")) is not None and count < 1:
        raise pytest.UsageError(f"mesh-harness: --ranks-schedules must be at least 1, not {count}")
