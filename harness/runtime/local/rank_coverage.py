"""Extends the caller's coverage measurement, such as pytest-cov's, into the ranks."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_CARRIED_OVER = ("source", "source_pkgs", "include", "omit", "branch")


def settings() -> dict[str, Any] | None:
    """Arguments for a rank's `Coverage`, if the caller is being measured."""
    measuring = sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None
    if measuring is None:
        return None
    return {name: measuring.get_option(f"run:{name}") for name in _CARRIED_OVER} | {
        "config_file": measuring.config.config_file or False,
        "data_file": str(Path(measuring.get_option("run:data_file")).absolute()),
        "data_suffix": True,  # pytest-cov combines such files at the end
    }


@contextmanager
def measured(arguments: dict[str, Any] | None) -> Iterator[None]:
    if arguments is None:
        yield
        return
    import coverage

    measuring = coverage.Coverage(**arguments)
    measuring.set_option(
        "run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"]
    )
    measuring.start()
    try:
        yield
    finally:
        measuring.stop()
        measuring.save()
