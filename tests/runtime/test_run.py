"""`harness.run`: what goes to the ranks, and what comes back."""

import contextlib
import json
import mmap
import os
import re
import sys
import threading
import traceback
from pathlib import Path

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from tests.support.programs import cold_mesh, ones, total, wait_until

LEFT_BEHIND = []


class Point:
    def __init__(self, x):
        self.x = x


def test_closures_and_lambdas_give_values_by_rank(ranks):
    offset = 10
    assert ranks.run(lambda scale: offset + scale * dist.get_rank(), 2, world_size=3) == [10, 12, 14]


def test_a_closure_may_name_the_modules_that_torch_gives_a_class_of_their_own(ranks):
    def program():
        torch.backends.cudnn.deterministic = True
        return torch.ops.aten.neg(torch.ones(1)).item(), torch.backends.cudnn.deterministic

    assert ranks.run(program, world_size=1) == [(-1, True)]


def test_this_modules_classes_are_the_same_on_both_sides(ranks):
    def swap():
        points = [None, None]
        dist.all_gather_object(points, Point(dist.get_rank()))
        return points[1 - dist.get_rank()]

    assert [(type(point), point.x) for point in ranks.run(swap)] == [(Point, 1), (Point, 0)]


def leave_something():
    LEFT_BEHIND.append(1)
    torch.left_behind = getattr(torch, "left_behind", 0) + 1
    return os.getpid(), len(LEFT_BEHIND), torch.left_behind


def test_each_run_has_fresh_processes(ranks):
    values = ranks.run(leave_something) + ranks.run(leave_something)
    assert len({pid for pid, *_ in values} - {os.getpid()}) == 4
    assert {counts for _, *counts in values for counts in [tuple(counts)]} == {(1, 1)}


def test_unseeded_ranks_draw_different_numbers_as_separate_processes_do(ranks):
    draws = ranks.run(lambda: (torch.rand(1).item(), numpy.random.rand()), world_size=3)
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [3, 3]


def test_ranks_see_torchruns_variables(ranks):
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR"
    seen = ranks.run(lambda: [os.environ[name] for name in names], backend="gloo")
    assert seen[1] == ["1", "1", "2", "2", "0", "127.0.0.1"]


def test_ranks_see_the_callers_present_surroundings(ranks, tmp_path, monkeypatch):
    ranks.run(int)  # the server starts before they change
    (tmp_path / "just_written.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADDED", "yes")
    monkeypatch.delenv("HOME", raising=False)

    def look():
        return (
            os.path.realpath("."),
            os.environ["ADDED"],
            "HOME" in os.environ,
            __import__("just_written").VALUE,
        )

    assert ranks.run(look, world_size=1) == [(str(tmp_path.resolve()), "yes", False, 7)]


def test_it_listens_on_loopback_alone(ranks):
    def addresses():
        cold_mesh(rows=2, columns=2)
        processes = psutil.Process(), psutil.Process().parent()
        return {
            found.laddr.ip for process in processes for found in process.net_connections() if not found.raddr
        }

    assert set.union(*ranks.run(addresses, world_size=4, backend="gloo")) == {"127.0.0.1"}


def test_an_exception_keeps_its_type_traceback_cause_and_rank(ranks):
    def fails_on_one():
        if dist.get_rank() == 2:
            raise KeyError("lost") from OSError("disk")
        dist.barrier()

    with pytest.raises(KeyError, match="Raised on rank 2 of 3") as caught:
        ranks.run(fails_on_one, world_size=3)
    assert (caught.value.args, caught.value.rank, repr(caught.value.__cause__)) == (
        ("lost",),
        2,
        "OSError('disk')",
    )
    assert traceback.extract_tb(caught.value.__traceback__)[-1].line.startswith('raise KeyError("lost")')


def asserts_on_its_rank():
    assert dist.get_rank() + 40 == 40


def test_assertions_keep_their_introspection(ranks):
    with pytest.raises(AssertionError, match=r"\(1 \+ 40\) == 40"):
        ranks.run(asserts_on_its_rank)


def test_large_values_and_floods_of_output_get_through(ranks, capsys):
    def flood(data):
        for _ in range(20_000):
            print("x" * 100)
        sys.stderr.write("unended")
        return data * 2

    values = ranks.run(flood, b"x" * 30_000_000)
    printed = capsys.readouterr()
    assert [len(value) for value in values] == [60_000_000] * 2
    assert [printed.out.count(f"[rank {rank}] {'x' * 100}\n") for rank in (0, 1)] == [20_000] * 2
    assert "[rank 1] unended\n" in printed.err


@settings(max_examples=8)
@given(st.lists(st.integers(-99, 99), min_size=1, max_size=3))
def test_hypothesis_can_drive_it(ranks, values):
    def add():
        mine = ones() * values[dist.get_rank()]
        dist.all_reduce(mine)
        return mine.item()

    assert ranks.run(add, world_size=len(values)) == [sum(values)] * len(values)


def test_a_preload_is_imported_once_and_reaches_no_other_run(ranks, tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("import os; IMPORTED_BY = os.getpid()")
    monkeypatch.syspath_prepend(tmp_path)
    assert all(ranks.run(lambda: os.getppid() == sys.modules["heavy"].IMPORTED_BY, preload=["heavy"]))
    assert not any(ranks.run(lambda: "heavy" in sys.modules))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import absent_module", "raised ModuleNotFoundError"),
        ("import torch; torch.set_num_threads(2)", "gave torch several threads"),
    ],
)
def test_a_preload_that_spoils_the_server_is_refused(ranks, tmp_path, monkeypatch, source, words):
    (tmp_path / "spoiler.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=f"importing spoiler {words}"):
        ranks.run(int, preload=["spoiler"])


def test_ranks_may_use_several_threads(ranks, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    torch.ones(1000, 1000).matmul(torch.ones(1000, 1000))  # would hang a fork of this process
    assert (
        ranks.run(lambda: (torch.get_num_threads(), torch.ones(1 << 20).sum().item())) == [(2, 1 << 20)] * 2
    )


def test_spawned_ranks_are_fresh_interpreters_and_are_watched(ranks):
    def program():
        assert str(os.getpid()) not in psutil.Process().cmdline()
        assert psutil.Process().cmdline() != psutil.Process().parent().cmdline()
        if dist.get_rank():
            total()

    with pytest.raises(harness.Deadlock, match="1 of 2 ranks"):
        ranks.run(program, start_method="spawn")


def test_two_threads_can_run_at_once():
    results = {}
    threads = [
        threading.Thread(
            target=lambda size=size: results.update({size: harness.run(dist.get_rank, world_size=size)})
        )
        for size in (1, 2)
    ]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert results == {1: [0], 2: [0, 1]}


def test_a_trace_has_a_track_for_each_rank_and_shows_the_unfinished_wait(ranks, tmp_path):
    def program():
        total(cold_mesh(shard=2).get_group())
        if dist.get_rank():
            dist.barrier()

    with pytest.raises(harness.Deadlock):
        ranks.run(program, trace=tmp_path / "new" / "run.json", backend="gloo", lazy_groups=False)
    events = json.loads((tmp_path / "new" / "run.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X" and event["pid"] == 1]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == [
        "rank 0",
        "rank 1",
    ]
    assert [(event["name"], event["cat"], event["args"]["finished"]) for event in slices[-3:]] == [
        ("wait for all_reduce", "shard", True),
        ("barrier", "shard", True),
        ("wait for barrier", "shard", False),
    ]


def test_the_watch_keeps_nothing_of_finished_calls(ranks):
    def program():
        from torch.distributed import _functional_collectives as functional

        from harness.intercept import chain

        for _ in range(300):
            total()
            functional.all_reduce(ones(), "sum", dist.group.WORLD).item()
            (dist.recv if dist.get_rank() else dist.send)(ones(), 1 - dist.get_rank())
        recorder = next(each for each in chain.interceptors if each.order is chain.Order.RECORD)
        unfinished = len(recorder.open.unfinished())
        return recorder.calls > 900, unfinished, len(recorder.open._polled), len(recorder.open._unpolled) < 5

    assert ranks.run(program, backend="gloo") == [(True, 0, 0, True)] * 2


def huge_kilobytes(pid):
    return int(re.search(r"AnonHugePages: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])


def kernel_gives_huge_pages():
    with mmap.mmap(-1, 4 << 20, flags=mmap.MAP_PRIVATE) as memory, contextlib.suppress(OSError):
        memory.write(bytes(len(memory)))
        memory.madvise(25)  # MADV_COLLAPSE
        return sys.platform == "linux"
    return False


def test_a_busy_fork_server_moves_to_huge_pages(ranks):
    if not kernel_gives_huge_pages():
        pytest.skip("this kernel has no MADV_COLLAPSE")
    for _ in range(2):
        server = ranks.run(os.getppid, world_size=8, backend="gloo", start_method="fork")[0]
    assert wait_until(lambda: huge_kilobytes(server) > 20_000)
