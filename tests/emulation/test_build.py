"""The build on first use. A script stands in for its two slow steps, which the other tests really run."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness._util.errors import BackendUnavailable
from harness.emulation import build


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Gives the step's exit statuses, and returns the log of the steps."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    log = tmp_path / "log"

    def ending_with(compiling=0, self_test=0):
        python = tmp_path / "python"
        python.write_text(
            f'#!/bin/sh\nif [ "$3" = {build.NAME} ]; then echo "compile$(ls)" >> {log}; touch half-built; '
            f"exit {compiling}; fi\necho test >> {log}; echo it is untrue; exit {self_test}\n"
        )
        python.chmod(0o700)
        monkeypatch.setattr(sys, "executable", str(python))
        return log

    return ending_with


def test_of_many_that_want_it_at_once_one_builds_it(steps):
    log, said = steps(), []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(build.ensure, [said.append] * 4))
    assert log.read_text().split() == ["compile", "test"] and "building" in said[0]
    build.ensure(pytest.fail)


def test_an_interrupted_build_starts_afresh(steps):
    steps(compiling=130)
    with pytest.raises(build.CannotEmulate, match="did not compile"):
        build.ensure(print)
    log = steps()
    build.ensure(print)
    assert log.read_text().split() == ["compile", "compile", "test"]


def test_a_torch_that_fails_the_self_test_is_refused_every_time(steps):
    steps(self_test=1)
    for _ in range(2):
        with pytest.raises(build.CannotEmulate, match="this torch is refused:\nit is untrue"):
            build.ensure(print)


def test_without_a_compiler_the_error_says_what_to_install_and_gloo_works(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BackendUnavailable, match=r"apt install g\+\+"):
        ranks.run(int, backend="emulated")
    assert ranks.run(int, backend="gloo") == [0, 0]


def test_the_self_test_fails_if_races_go_unseen(ranks):
    ranks.run(int, backend="emulated", world_size=1)
    blind = "from harness.emulation import self_test as t; t._Races.race = lambda *sides: None; t.main()"
    result = subprocess.run([sys.executable, "-c", blind], capture_output=True, text=True)
    assert result.returncode == 1 and "not true that a missing wait is seen" in result.stderr


EXITS_WITH_WORK_QUEUED = """
import torch, torch.distributed as dist, harness.emulation.process
harness.emulation.process.install()
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
for tensor in [torch.ones(200_000, device="cuda") for _ in range(300)]:
    dist.all_reduce(tensor, async_op=True)
"""


def test_a_process_may_exit_with_work_queued_as_the_self_test_does():
    build.ensure(print)
    result = subprocess.run([sys.executable, "-c", EXITS_WITH_WORK_QUEUED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


FREES_WITH_GLOO_LATE = """
import os, threading, weakref, torch, torch.distributed as dist, harness.emulation.process
harness.emulation.process.install()
from harness.emulation import transfers
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
for task in set(map(int, os.listdir("/proc/self/task"))) - {each.native_id for each in threading.enumerate()}:
    os.sched_setscheduler(task, os.SCHED_IDLE, os.sched_param(0))
flat, freed_by = transfers._flat, set()
def followed(tensor):
    weakref.finalize(view := flat(tensor), lambda: freed_by.add(threading.current_thread().name))
    return view
transfers._flat = followed
for _ in range(30):
    dist.all_reduce(torch.ones(2, device="cuda"))
    dist.all_to_all_single(torch.ones(2, device="cuda"), torch.ones(2, device="cuda"))
    dist.broadcast(torch.ones(2, device="cuda"), 0)
    torch.cuda.synchronize()
print(*freed_by, sep=",")
"""


def test_no_thread_of_gloo_frees_a_tensor_which_at_exit_would_abort():
    build.ensure(print)
    result = subprocess.run([sys.executable, "-c", FREES_WITH_GLOO_LATE], capture_output=True, text=True)
    assert result.stdout == "mesh-harness GPU\n", result.stderr
