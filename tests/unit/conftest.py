import textwrap
from pathlib import Path

import pytest

from harness.composer.config.reader import read_config
from harness.mesh.plan import PlanError


@pytest.fixture(autouse=True)
def _no_fsdp_version(monkeypatch):
    monkeypatch.delenv("FSDP_VERSION", raising=False)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write train.yaml in a fresh working directory, so that messages have a fixed path."""
    monkeypatch.chdir(tmp_path)

    def write(content):
        Path("train.yaml").write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )
        return "train.yaml"

    return write


@pytest.fixture
def read(write):
    return lambda content, world_size=8, **options: read_config(write(content), world_size, **options)


@pytest.fixture
def refusal(read):
    def refusal(content, world_size=8, **options):
        with pytest.raises(PlanError, match=r"^train\.yaml: ") as caught:
            read(content, world_size, **options)
        return str(caught.value).removeprefix("train.yaml: ")

    return refusal
