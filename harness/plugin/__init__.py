"""The pytest plugin. Until a test needs ranks, it imports no torch and starts no process."""

import pytest

from harness.plugin import settings
from harness.plugin.fixtures import ranks, shared_tmp_path, world_size
from harness.plugin.marks import pytest_generate_tests
from harness.plugin.settings import pytest_addoption

__all__ = ["pytest_addoption", "pytest_generate_tests", "ranks", "shared_tmp_path", "world_size"]


def pytest_configure(config: pytest.Config) -> None:
    if config.getini("ranks_marker"):
        config.addinivalue_line(
            "markers", "world_size(*sizes, **settings): run the test on every rank, once for each size"
        )
    config.addinivalue_line("markers", "nccl_only: skip a multi-rank test unless its ranks get NCCL")
    settings.check(config)
    if not config.pluginmanager.has_plugin(settings.RANK_SIDE):
        from harness.plugin.session import Session
        from harness.plugin.summary import Summary

        config.pluginmanager.register(Session(config), "mesh-harness-session")
        config.pluginmanager.register(Summary(config), "mesh-harness-summary")
