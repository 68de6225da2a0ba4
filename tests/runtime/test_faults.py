"""No false pass and no wrong blame, however a rank ends; and nothing is left running."""

import contextlib
import ctypes
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch.distributed as dist

import harness
from tests.support.programs import assert_names_its_lines, is_alive, wait_until


class Stubborn(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


def recurse():
    recurse()


def throw(error):
    raise error


def must_raise():
    with pytest.raises(ValueError):
        pass


FAULTS = {
    "exception": (lambda: 1 / 0, ZeroDivisionError, "division by zero"),
    "unpicklable exception": (lambda: throw(Stubborn(1, 2)), Stubborn, "1 and 2"),
    "no raise": (must_raise, pytest.fail.Exception, "DID NOT RAISE"),
    "segfault": (lambda: ctypes.string_at(0), harness.RankDied, "SIGSEGV"),
    "abort": (os.abort, harness.RankDied, "SIGABRT"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), harness.RankDied, "SIGKILL"),
    "silent exit": (lambda: os._exit(0), harness.RankDied, "exited with status 0"),
    "sys.exit": (sys.exit, harness.RankDied, "SystemExit"),
}


@pytest.mark.parametrize(("culprit", "others_wait"), [(0, True), (2, True), (1, False)])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_culprit_and_the_cause_are_named(ranks, fault, culprit, others_wait):
    act, kind, words = FAULTS[fault]

    def program():
        dist.barrier()
        if dist.get_rank() == culprit:
            act()
        if others_wait:
            dist.barrier()

    with pytest.raises(kind) as caught:
        ranks.run(program, world_size=3, timeout=30)
    report = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert words in report and f"rank {culprit} of 3" in report
    assert "Connection" not in report
    assert ranks.run(dist.get_rank) == [0, 1]


@pytest.mark.parametrize(
    ("act", "kind", "words"),
    [
        (lambda: throw(Frozen(7)), Frozen, "7"),
        (b"\xff".decode, UnicodeDecodeError, "invalid start byte"),
        (recurse, RecursionError, "maximum recursion"),
        (lambda: {}[object()], KeyError, "object object"),
    ],
)
def test_odd_exceptions_keep_their_type_and_words(ranks, act, kind, words):
    with pytest.raises(kind, match=words):
        ranks.run(act, world_size=1)


def test_a_crash_shows_its_line(ranks):
    def program():
        ctypes.string_at(0)  # <-

    with pytest.raises(harness.RankDied) as caught:
        ranks.run(program, world_size=1)
    assert_names_its_lines(caught.value, program)


def test_the_first_failure_leads(ranks):
    def program():
        dist.barrier()
        if dist.get_rank() == 0:
            time.sleep(0.5)
        raise (KeyError if dist.get_rank() else ValueError)

    with pytest.raises(KeyError):
        ranks.run(program)


def test_a_mocked_clock_does_not_shift_the_blame(ranks):
    def program():
        if dist.get_rank() == 1:
            raise KeyError("first")
        with contextlib.suppress(RuntimeError):
            dist.barrier()  # broken only once rank 1 has failed
        time.time = lambda: 0.0
        raise ValueError("second")

    with pytest.raises(KeyError, match="first"):
        ranks.run(program, backend="gloo")


def test_the_deadline_passes_under_a_frozen_clock(ranks, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(harness.RunTimeout):
        patch.setattr(time, "monotonic", lambda: 0.0)
        ranks.run(time.sleep, 20, timeout=1)


def test_a_skip_does_not_hide_a_later_failure(ranks):
    def program():
        if dist.get_rank() == 0:
            pytest.skip("not here")
        time.sleep(1.2)
        raise KeyError

    with pytest.raises((KeyError, pytest.skip.Exception)) as caught:
        ranks.run(program)
    assert caught.type is KeyError


def test_a_skip_on_every_rank_is_a_skip(ranks):
    with pytest.raises(pytest.skip.Exception, match="not here"):
        ranks.run(lambda: pytest.skip("not here"))


def test_what_cannot_be_pickled_is_named(ranks):
    with pytest.raises(TypeError, match="argument 2, a lock, cannot be pickled"):
        ranks.run(max, 1, threading.Lock())
    with pytest.raises(pickle.PicklingError, match="the result of rank 1, a lock, cannot be pickled"):
        ranks.run(lambda: threading.Lock() if dist.get_rank() else None)


def spins():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True: pass  # fmt: skip  # noqa: E701  # <-


def holds_the_gil():
    ctypes.PyDLL(None).sleep(600)  # <-


def leaves_a_thread_running():
    def forever():
        time.sleep(600)  # <-

    threading.Thread(target=forever).start()


@pytest.mark.parametrize("program", [spins, holds_the_gil, leaves_a_thread_running])
def test_the_deadline_takes_the_stack_and_then_the_process(ranks, program, tmp_path):
    def note_and_run():
        (tmp_path / "pid").write_text(str(os.getpid()))
        program()

    with pytest.raises(harness.RunTimeout) as caught:
        ranks.run(note_and_run, world_size=1, timeout=2, backend="gloo")
    assert_names_its_lines(caught.value, program)
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_a_dead_fork_server_is_replaced(ranks):
    os.kill(server := ranks.run(os.getppid)[0], signal.SIGKILL)
    assert ranks.run(os.getppid)[0] != server
    with pytest.raises(harness.RankDied, match="fork server died"):
        ranks.run(lambda: (os.kill(os.getppid(), signal.SIGKILL), time.sleep(600)), world_size=1)
    assert ranks.run(dist.get_rank) == [0, 1]


STUCK_TEST = """
import pathlib, signal, time, pytest, torch

@pytest.mark.world_size(2)
def test_stuck():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    batches = iter(torch.utils.data.DataLoader(range(4), num_workers=1))
    pathlib.Path(f"started{torch.distributed.get_rank()}").touch()
    time.sleep(600)
"""


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=lambda sent: sent.name)
def test_nothing_outlives_pytest(tmp_path, sent):
    (tmp_path / "test_stuck.py").write_text(STUCK_TEST)
    command = "import signal, pytest; signal.signal(signal.SIGINT, signal.default_int_handler); pytest.main()"
    with subprocess.Popen([sys.executable, "-c", command], cwd=tmp_path) as caller:
        try:
            wait_until(lambda: len(list(tmp_path.glob("started*"))) == 2)
            descendants = [process.pid for process in psutil.Process(caller.pid).children(recursive=True)]
        finally:
            caller.send_signal(sent)
    assert len(descendants) >= 5  # a server, two ranks and their workers
    wait_until(lambda: not any(map(is_alive, descendants)), seconds=10)
