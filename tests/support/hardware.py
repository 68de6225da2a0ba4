"""A pytest plugin: marks for what a GPU test needs."""

import pytest

from harness.plugin import settings


def pytest_configure(config):
    config.addinivalue_line("markers", "one_gpu: one card is enough for it")
    config.addinivalue_line("markers", "real_gpu: emulated GPUs cannot show it")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and settings.options(item.config).backend == "emulated":
        pytest.skip("needs real GPUs")
