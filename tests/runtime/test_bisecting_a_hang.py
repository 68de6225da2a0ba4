"""A hang between real ranks, planted in a package's history."""

import pytest

from tests.bisect.toys import Bench, log_of

REDUCE = """
import torch
import torch.distributed as dist

def log_loss():
    if {condition}:
        dist.all_reduce(torch.ones(1))
    dist.barrier(group=dist.new_group())
"""
# Only the ranks import the package, so only they can confirm where it came from.
PROBE = """
import harness

def body():
    import toy
    toy.log_loss()

def test_logging():
    harness.run(body, world_size=2, timeout=20)
"""


@pytest.mark.full_matrix
def test_commit_that_makes_ranks_hang(tmp_path):
    bench = Bench(tmp_path)
    sound, hangs = (REDUCE.format(condition=condition) for condition in ("True", "dist.get_rank() == 0"))
    _, culprit, _ = bench.history(sound, hangs, hangs)
    bench.install_copy({"toy/__init__.py": sound})
    bench.probe(PROBE)

    result = bench.search("--match", "Deadlock|RunTimeout")

    assert result["first_bad"] == culprit
    assert "all_reduce" in result["failure"]
    assert log_of(result["good"]).count("imported toy from") == 2
