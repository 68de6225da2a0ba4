"""What a hang's report says."""

import re
import time

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import harness
from harness._util import timing
from tests.support.programs import assert_names_its_lines, cold_mesh, total


def without_places(error):
    return re.sub(r" {4,}(?=\S+\()", "  ", re.sub(r"\S*test_hang_reports.py:\d+", "FILE", str(error)))


def test_the_report_folds_ranks_names_axes_and_shows_where_histories_part(ranks):
    def log(group):
        dist.all_reduce(torch.ones(128), group=group)

    def main():
        group = cold_mesh(data_parallel_shard=4).get_group()
        if dist.get_rank() != 2:
            log(group)
        dist.all_reduce(torch.ones(128), group=group)

    with pytest.raises(harness.Deadlock) as caught:
        ranks.run(main, world_size=4, backend="gloo", lazy_groups=False)
    assert_expected_inline(
        without_places(caught.value),
        """\
Deadlock: 3 of 4 ranks wait for a call that cannot come.

  ranks 0, 1, 3  waiting in all_reduce #2 on data_parallel_shard [0-3], float32[128], for rank 2
                 FILE in main  dist.all_reduce(torch.ones(128), group=group)
  rank 2         returned after all_reduce #1 on data_parallel_shard [0-3] at FILE

Ranks first differ at all_reduce #2 on data_parallel_shard [0-3]: ranks 0, 1, 3 came to it at FILE; rank 2 never came.

They have met from different lines since all_reduce #1 on data_parallel_shard [0-3]: ranks 0, 1, 3 at FILE; rank 2 at FILE.""",
    )


def test_an_exception_behind_a_hanging_finally_is_shown(ranks):
    def program():
        side = dist.new_group()
        if dist.get_rank():
            try:
                raise KeyError("the real cause")
            finally:
                total(side)
        total()

    with pytest.raises(harness.Deadlock, match="while handling KeyError: 'the real cause'"):
        ranks.run(program, world_size=2, backend="gloo")


def test_when_unsure_it_voices_a_suspicion_and_waits_for_the_deadline(ranks, monkeypatch, capsys):
    def program():
        if dist.get_rank():
            time.sleep(600)  # <-
        dist.barrier()  # <-

    monkeypatch.setattr(timing, "SUSPECT_AFTER", 0.5)
    with pytest.raises(harness.RunTimeout) as caught:
        ranks.run(program, world_size=2, timeout=4, backend="gloo")
    assert_names_its_lines(caught.value, program)
    printed = capsys.readouterr().err
    assert printed.count("Suspected hang") == 1
    assert_names_its_lines(printed, program)
