"""The pytest plugin. Until a test needs ranks, it imports no torch and starts no process."""

from collections.abc import Generator

import pytest

from harness.plugin import settings
from harness.plugin.emulated_here import EmulatedHere
from harness.plugin.fixtures import ranks, shared_tmp_path, world_size
from harness.plugin.marks import pytest_generate_tests
from harness.plugin.selection import Selection
from harness.plugin.settings import pytest_addoption

__all__ = ["pytest_addoption", "pytest_generate_tests", "ranks", "shared_tmp_path", "world_size"]


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser) -> Generator[None]:
    manager = early_config.pluginmanager
    if (
        not manager.has_plugin(settings.RANK_SIDE)
        and (options := settings.options(early_config)).backend == "emulated"
    ):
        manager.register(EmulatedHere(options), "mesh-harness-emulated")
    yield
    settings.add_subject_unless_taken(parser)


def pytest_configure(config: pytest.Config) -> None:
    if config.getini("ranks_marker"):
        config.addinivalue_line(
            "markers", "world_size(*sizes, **settings): run the test on every rank, once for each size"
        )
    config.addinivalue_line("markers", "nccl_only: skip a multi-rank test unless its ranks get NCCL")
    settings.check(config)
    config.pluginmanager.register(Selection(), "mesh-harness-selection")
    if not config.pluginmanager.has_plugin(settings.RANK_SIDE):
        from harness.plugin.session import Session
        from harness.plugin.summary import Summary

        config.pluginmanager.register(Session(config), "mesh-harness-session")
        config.pluginmanager.register(Summary(config), "mesh-harness-summary")
