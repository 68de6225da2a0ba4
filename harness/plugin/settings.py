"""The plugin's options and ini settings."""

from typing import Any

import pytest

from harness.launch.options import BACKENDS, START_METHODS, Options

RANK_SIDE = "mesh-harness-rank-side"  # the plugin that is there only in the ranks' own pytest

# Each is a flag, --ranks-NAME, and an ini setting, ranks_NAME.
_VALUES = {
    "backend": (str, "|".join(BACKENDS), "auto, the default, picks NCCL where there are enough GPUs"),
    "timeout": (float, "SECONDS", "the deadline of each run (default 120)"),
    "start_method": (str, "|".join(START_METHODS), "how ranks start (default: fork on Linux, else spawn)"),
}
_SWITCHES = {
    "lazy_groups": "make gloo block at a group's first use, as NCCL does",
    "no_watch": "do not look for deadlocks and mismatches",
    "device_id": "bind the default group to its GPU, so that NCCL makes groups eagerly",
    "share_gpu": "experimental: let ranks share GPUs when there are too few",
    "strict_gpu": "under auto, stop if there is an NVIDIA device that torch cannot use",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ranks", "multi-rank tests (mesh-harness)").addoption
    for name, (kind, metavar, text) in _VALUES.items():
        add(_flag(name), type=kind, metavar=metavar, help=text)
        parser.addini(f"ranks_{name}", text)
    for name, text in _SWITCHES.items():
        add(_flag(name), action="store_true", help=text)
        parser.addini(f"ranks_{name}", text, type="bool", default=False)
    add(
        "--ranks-schedules",
        type=int,
        metavar="N",
        help="run each multi-rank test under N schedules of delays",
    )
    add("--ranks-schedule", type=int, metavar="SEED", help="replay one schedule of delays")
    add(
        "--ranks-pdb",
        type=int,
        metavar="RANK",
        help="give this rank the terminal, for breakpoint() and post-mortem",
    )
    add("--ranks-trace", metavar="DIR", help="write a Chrome trace of each run into this folder")
    add("--ranks-reports", metavar="DIR", help="also write each failed test's hang report into this folder")
    subjects = "the implementation under test: reference, composer or composer-patched (default: all)"
    add("--subject", action="append", default=[], metavar="NAME", help=subjects)
    parser.addini("ranks_subject", subjects, type="args")
    parser.addini(
        "ranks_preload", "modules to import once in the fork server, not on every rank", type="args"
    )
    parser.addini(
        "ranks_marker", "false leaves the world_size marker to the suite", type="bool", default=True
    )


def _flag(name: str) -> str:
    return f"--ranks-{name.replace('_', '-')}"


def setting(config: pytest.Config, name: str) -> Any:
    given = config.getoption(f"ranks_{name}")
    if name in _SWITCHES:
        return given or config.getini(f"ranks_{name}")
    in_file = config.getini(f"ranks_{name}")
    return _VALUES[name][0](in_file) if given is None and in_file else given


def options(config: pytest.Config) -> Options:
    return Options().but(
        **{name: setting(config, name) for name in (*_VALUES, "lazy_groups", "device_id", "share_gpu")},
        watch=not setting(config, "no_watch"),
        preload=config.getini("ranks_preload"),
        debug_rank=config.getoption("ranks_pdb"),
    )


def schedules(config: pytest.Config) -> list[int]:
    if (replayed := config.getoption("ranks_schedule")) is not None:
        return [replayed]
    return list(range(1, (config.getoption("ranks_schedules") or 0) + 1))


def check(config: pytest.Config) -> None:
    try:
        options(config).but(
            schedule=config.getoption("ranks_schedule"), trace=config.getoption("ranks_trace")
        )
        if (count := config.getoption("ranks_schedules")) is not None and count < 1:
            raise ValueError(f"--ranks-schedules must be at least 1, not {count}")
        if config.getoption("ranks_pdb") is not None and config.getoption("numprocesses", None):
            raise ValueError("--ranks-pdb needs the terminal, so it cannot be used with xdist's -n")
    except ValueError as error:
        raise pytest.UsageError(f"mesh-harness: {error}") from None
