import pytest
import torch  # noqa: F401  # pytester forgets inner imports, and torch cannot be imported twice

import harness.plugin.marked  # noqa: F401  # likewise, so that they share one fork server


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    """Runs pytest inside this process, so that every inner session shares one fork server."""
    monkeypatch.setenv("COLUMNS", "200")
    return lambda *arguments: pytester.runpytest_inprocess("--ranks-backend=gloo", *arguments)
