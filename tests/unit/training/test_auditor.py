"""The audit's judge, on snapshots that are written by hand."""

import subprocess
import sys

import pytest

from harness._util.errors import NothingAudited
from harness.training.auditor import Auditor
from harness.training.keys import GRADIENT, UPDATED, WEIGHT, Key
from harness.training.snapshot import REPLICATE, SHARD, TENSOR, Axis, Mark, Role, Snapshot

REPLICATED = Role(axes=(Axis(REPLICATE, (0, 1), splits=False),))


def snapshot(step, parameters, optimizer=1, **more):
    """Each parameter is (role, a number for its weight, a number for its gradient)."""
    marks = {}
    for name, (_, weight, gradient) in parameters.items():
        digests = {WEIGHT: (weight, step), GRADIENT: gradient, UPDATED: (weight, gradient, step + 1)}
        marks |= {Key(kind, name): Mark((), hash(digest), 1.0) for kind, digest in digests.items()}
    roles = {name: role for name, (role, _, _) in parameters.items()}
    family = tuple(roles) if step == 1 else ()
    return Snapshot(optimizer, step, (), marks, roles, [{"lr": 0.1}], family, **more)


def audit(parameters_of, ranks=2, **more):
    auditor = Auditor(ranks, (), exact=True)
    for step in 1, 2, 3:
        for rank in range(ranks):
            auditor.add(rank, snapshot(step, parameters_of(rank), **more))
    auditor.finish()
    return auditor


def test_the_summary_gives_each_parameters_axes():
    def parameters(rank):
        shard = Axis(SHARD, (rank % 2, rank % 2 + 2), splits=True)
        tensor = Axis(TENSOR, (rank // 2 * 2, rank // 2 * 2 + 1), splits=True)
        return {"a": (Role(axes=(shard, tensor)), rank, rank), "b": (Role(axes=(shard,)), rank, rank)}

    summary = audit(parameters, ranks=4).summary()
    assert "layout: shard 2 x tensor 2: 1 parameter, such as a\n  layout: shard 2: 1 parameter" in summary


def test_a_parameter_that_may_be_split_switches_no_rule_off_for_another():
    auditor = audit(lambda rank: {"expert": (Role(may_be_split=True), 5, rank), "b": (REPLICATED, 7, rank)})
    assert auditor.found[0].what == "at step 1, replicas of the gradient of b differ."


@pytest.mark.parametrize(("start", "is_fault"), [(lambda rank: 5, True), (lambda rank: rank, False)])
def test_with_no_wrapper_ranks_that_start_alike_are_replicas(start, is_fault):
    assert bool(audit(lambda rank: {"a": (Role(), start(rank), rank)}).found) == is_fault


def test_ranks_that_share_a_model_in_an_unknown_way_are_no_pass():
    finding, _ = audit(lambda rank: {"a": (Role(), rank, rank)}, communicates=True).found
    assert finding.kind is NothingAudited
    assert "no rule across ranks could run" in finding.what


def test_optimizers_are_paired_by_what_they_hold_and_not_by_their_order():
    auditor = Auditor(2, (), exact=True)
    auditor.add(0, snapshot(1, {"probe": (Role(), 3, 3)}))
    for rank in 0, 1:
        auditor.add(rank, snapshot(1, {"a": (REPLICATED, 7, rank)}, optimizer=2 - rank))
    assert "the gradient of a differ" in auditor.found[0].what


def test_the_judges_need_no_torch():
    code = "import sys, harness.training.follower, harness.training.diff; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
