"""`mesh-harness explain` on made-up dumps, whole and damaged."""

import json
import os
import pickle

import pytest
from click.testing import CliRunner
from expecttest import assert_expected_inline
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.cli import main
from tests.support.dumps import entry, hsdp, write

WORLD = "0", "default_pg"


def explain(folder, *flags):
    return CliRunner().invoke(main, ["explain", str(folder), *flags])


def answer(folder):
    result = explain(folder, "--json")
    return result.exit_code, json.loads(result.stdout)


def job(size=16, culprit=None):
    return {rank: hsdp(rank, size, 12, culprit) for rank in range(size)}


def pair(*entries):
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1]"}}
    return enumerate({"version": "2.10", "pg_config": config, "entries": each} for each in entries)


def test_a_large_job_fits_a_screen(tmp_path):
    result = explain(write(tmp_path, job(512, culprit=77).items()))
    assert result.exit_code == 1
    assert_expected_inline(
        result.stdout,
        """\
Hang: 511 of 512 ranks wait, and rank 77 never came.

  rank 77                   in no call, after all_reduce #4 on world [0-511] at /job/train.py:30
  ranks 72-76, 78, 79       unfinished: all_gather #5 on shard [72-79], float32[4], for rank 77
                            /job/train.py:10 in step
  ranks 0, 8, 16 ... 504 (63 in all)  unfinished: all_reduce #5 on replicate [0-504 by 8], float32[4], for rank 72
                            /job/train.py:20 in step
                            Likewise, in their own groups: ranks 1-7, 9-15, 17-23 ... 505-511 (441 in all)

Ranks first differ at all_gather #5 on shard [72-79]: ranks 72-76, 78, 79 came to it at /job/train.py:10; rank 77 never came.

What the dumps cannot show:
  - They have no stack of a rank that is in no call. harness.attach() shows that.
""",
    )


@pytest.mark.parametrize("suffix", ["", ".json", ".pkl"])
def test_each_format_gives_the_same_answer(tmp_path, suffix):
    status, found = answer(write(tmp_path, job(culprit=3).items(), suffix))
    assert (status, found["verdict"], found["awaited"], len(found["waiting"])) == (1, "hang", [3], 15)


def test_a_healthy_job_shows_no_hang(tmp_path):
    (write(tmp_path, job().items()) / "notes.txt").write_text("not a dump")
    status, found = answer(tmp_path)
    assert (status, found["verdict"], found["notes"]) == (0, "none", [])


def test_dumps_taken_at_different_moments_show_no_fault(tmp_path):
    status, found = answer(write(tmp_path, ((rank, hsdp(rank, 8, 12 + 3 * rank)) for rank in range(8))))
    assert (status, found["verdict"]) == (3, "inconclusive")
    assert "different moments" in found["report"]


def test_a_mismatch_is_found_even_if_it_ended(tmp_path):
    dumps = job()
    dumps[5]["entries"][4] = entry(4, ("r5", "mesh_replicate"), 2, size=6, line=21)
    result = explain(write(tmp_path, dumps.items()))
    assert result.exit_code == 1
    assert_expected_inline(
        result.stdout,
        """\
Mismatch: ranks meet with different sizes at call #2 on replicate [5, 13].

  rank 5   all_reduce, float32[6]
           /job/train.py:21 in step
  rank 13  all_reduce, float32[4]
           /job/train.py:20 in step
""",
    )


def test_a_skipped_call_is_traced_to_where_the_lines_part(tmp_path):
    whole = [entry(n, WORLD, n + 1, line=10 + n % 2, done=n < 5) for n in range(6)]
    skipping = [entry(n, WORLD, n + 1, line=10 + (n + (n > 1)) % 2) for n in range(5)]
    assert (
        "met from different lines since all_reduce #3"
        in explain(write(tmp_path, pair(whole, skipping))).stdout
    )


def test_messages_are_matched_by_pair_and_a_batch_ends_with_its_last_entry(tmp_path):
    def message(number, title, batch, done=False):
        return entry(number, WORLD, 0, title, done=done) | {"is_p2p": True, "p2p_seq_id": batch}

    ended = [message(0, "send 0->1", 1), message(1, "coalesced", 1, done=True)]
    other = [message(0, "recv 1<-0", 1, done=True), message(1, "recv 1<-0", 2)]
    status, found = answer(write(tmp_path, pair([*ended, message(2, "recv 0<-1", 2)], other)))
    assert (status, found["verdict"]) == (1, "deadlock")
    assert "send" not in found["report"]


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: os.truncate(file, 999)])
@pytest.mark.parametrize(("lost", "status"), [(3, 3), (15, 1)])
def test_it_says_what_a_lost_dump_leaves_open(tmp_path, damage, lost, status):
    damage(write(tmp_path, job(culprit=3).items()) / f"nccl_trace_rank_{lost}")
    code, found = answer(tmp_path)
    assert (code, found["without_dump"], 3 in found["awaited"]) == (status, [lost], True)
    assert f"There is none for rank {lost}" in found["report"]


def test_rings_that_wrapped_at_different_calls_are_lined_up(tmp_path):
    dumps = job(culprit=3)
    for rank, dump in dumps.items():
        del dump["entries"][: rank % 7 + 1]
    status, found = answer(write(tmp_path, dumps.items()))
    assert (status, found["awaited"]) == (1, [3])
    assert "has wrapped" in found["report"]


def test_a_rank_whose_ring_has_dropped_the_group_is_not_blamed(tmp_path):
    later = [entry(900, ("s", "mesh_shard"), 50)]
    status, found = answer(write(tmp_path, pair([entry(0, WORLD, 7, done=False)], later)))
    assert (status, found["verdict"]) == (3, "inconclusive")
    assert "rank 1 has wrapped past" in found["report"]


def test_a_dump_runs_no_code_and_its_text_stays_text(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dumps = job(8, culprit=3)
    dumps[0]["entries"][-1] |= {"frames": [{"name": "\x1b[2J", "filename": "/job/[b]a.py", "line": 1}]}
    dumps[1]["entries"][-1] |= {"frames": [{"name": "f", "filename": str(tmp_path / "secret"), "line": 1}]}
    (tmp_path / "secret").write_text("a password")
    (write(tmp_path, dumps.items()) / "nccl_trace_rank_7").write_bytes(pickle.dumps(Planted()))
    report = explain(tmp_path).stdout
    assert not (tmp_path / "ran").exists()
    assert "names the code 'posix.mkdir'" in report
    assert (r"/job/[b]a.py:1 in \x1b[2J" in report, "a password" in report) == (True, False)


def test_wrong_folders_are_refused_by_cause(tmp_path):
    assert "no file's name ends in a rank's number" in explain(tmp_path).output
    (tmp_path / "rank_0").touch()
    os.truncate(tmp_path / "rank_0", 10**9)
    assert "larger than the limit of 256 MB" in explain(tmp_path).output
    (tmp_path / "rank_0").write_bytes(pickle.dumps(hsdp(0, 8, 3)))
    result = explain(write(tmp_path, job(8).items()))
    assert (result.exit_code, "are both dumps of rank 0" in result.output) == (2, True)


SCALARS = st.none() | st.integers() | st.text(max_size=3)
ANYTHING = SCALARS | st.lists(SCALARS | st.lists(SCALARS, max_size=2), max_size=2)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([*entry(0, WORLD, 1)]), ANYTHING, st.booleans())
def test_no_strange_value_crashes_it(tmp_path, key, value, done):
    dumps = pair([entry(0, WORLD, 1), entry(1, WORLD, 2, done=done) | {key: value}], [entry(0, WORLD, 1)])
    assert answer(write(tmp_path, dumps))[0] in (0, 1, 3)
