"""Searching releases, on a local index and on the real one."""

import os
from pathlib import Path

import pytest

from tests.bisect.toys import FAILS, PASSES, PROBE

EXAMPLES = Path(__file__).parents[2] / "examples" / "bisect"


def test_first_bad_release_in_version_order_with_its_torch_pin(bench):
    bench.release("0.8", PASSES)
    bench.release("0.9", PASSES, "Requires-Dist: not-on-the-index")
    bench.release("0.10rc1", FAILS)
    bench.release("0.10", FAILS, "Requires-Dist: torch (<2,>=1.13)")
    bench.install_copy({"toy/__init__.py": PASSES})
    bench.probe(
        PROBE + "    import importlib.metadata\n    assert importlib.metadata.version('toy-dist') < '1'"
    )

    result = bench.answer("--package", "Toy_Dist", "--good", "v0.8.0", "--bad", "0.10")

    assert (result["first_bad"], result["exit"]) == ("0.10", 0)
    assert [step["revision"] for step in result["steps"]] == ["0.10", "0.8", "0.9"]
    assert (result["torch"]["pin"], result["torch"]["excluded"]) == (">=1.13,<2", True)


def test_release_that_cannot_be_installed_is_skipped_and_a_yanked_one_can_be_an_end(bench):
    bench.release("1", PASSES)
    bench.release("2", FAILS, "Requires-Python: <3")
    bench.release("3", FAILS, yanked=True)
    result = bench.answer("--package", "toy-dist", "--good", "1", "--bad", "3")
    assert (result["candidates"], result["exit"]) == (["2", "3"], 3)
    assert "cannot be installed" in result["steps"][-1]["detail"]


def test_unknown_release_is_refused_with_its_neighbours(bench):
    bench.release("1.0", PASSES)
    bench.release("2.0", PASSES)
    done = bench.bisect("--package", "toy-dist", "--good", "1.5", "--bad", "2.0")
    assert done.returncode == 2
    assert "no release 1.5. The nearest are 1.0, 2.0" in done.stderr


@pytest.mark.composer
@pytest.mark.full_matrix
def test_real_composer_release_that_refused_device_mesh(bench):
    bench.env = {**os.environ, "XDG_CACHE_HOME": bench.env["XDG_CACHE_HOME"]}
    result = bench.answer(
        "--good", "0.24.0", "--bad", "0.25.0", probe=[str(EXAMPLES / "probe_device_mesh.py")]
    )
    assert result["first_bad"] == "0.24.1"
    assert "device mesh" in result["failure"]
    assert result["torch"]["excluded"]
