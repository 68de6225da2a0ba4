"""A project of its own, with no ranks, sees emulated GPUs in pytest's process."""

import pytest

TESTS = """
import pytest, torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

def test_racy():
    batch, side = torch.ones(64, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        batch.mul(2)

def test_innocent():
    assert torch.ones(64, device="cuda").sum() == 64
"""


@pytest.mark.parametrize("flags", [["--ranks-backend=emulated"], ["-o", "ranks_backend=emulated"]])
def test_gpu_tests_run_and_a_race_fails_only_its_own(pytester, flags):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess(*flags)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED *::test_racy*"])
