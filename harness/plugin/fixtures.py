"""The plugin's fixtures."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pytest
from typing_extensions import Unpack

from harness.plugin.marks import size_of
from harness.runtime.options import Settings

_Value = TypeVar("_Value")

SHARED_FOLDER = pytest.StashKey[Path]()


class Ranks:
    """What the `ranks` fixture gives."""

    def run(
        self, function: Callable[..., _Value], /, *args: Any, **settings: Unpack[Settings]
    ) -> list[_Value]:
        """`harness.run`: call the function on fresh ranks, and return its values by rank."""
        __tracebackhide__ = True
        from harness.runtime.api import run

        return run(function, *args, **settings)


@pytest.fixture(scope="session")  # it holds no state, so Hypothesis may use it for many examples
def ranks() -> Ranks:
    """Runs functions on real ranks: `ranks.run(function, *args, world_size=4)`."""
    return Ranks()


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """One temporary folder for all ranks of this test. (`tmp_path` is each rank's own.)"""
    folder: Path = request.node.stash.get(SHARED_FOLDER, None) or request.getfixturevalue("tmp_path")
    if not folder.is_dir():
        raise FileNotFoundError(
            f"this node cannot see rank 0's {folder}: run from a file system that all nodes share"
        )
    return folder


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> int:
    """The size that this item of a test marked `world_size` runs at."""
    return int(size_of(request.node))
