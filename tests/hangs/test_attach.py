"""`attach` is safe to leave on."""

import gc
import json
import pickle
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import harness
from harness._torch import compat
from tests.support.programs import ones, total, wait_until


def unwatched(program, **options):
    return harness.run(
        program, **{"world_size": 2, "backend": "gloo", "watch": False, "timeout": 60} | options
    )


def root_store():
    return dist.distributed_c10d._get_default_store()._underlying_non_prefix_store


def is_attached():
    return any("attach" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize("recorder", ["2000", "0"])
@pytest.mark.parametrize("backend", ["gloo", "emulated"])
def test_a_healthy_job_stores_nothing_and_keeps_no_tensor(backend, recorder, monkeypatch, capfd):
    def program():
        dist.barrier()
        before = root_store().num_keys()
        harness.attach(after=0.5, abort=True)
        dist.all_reduce(tensor := ones())
        held = weakref.ref(tensor)
        tensor.tolist()
        del tensor
        time.sleep(1.5)  # every rank pauses
        dist.barrier()
        gc.collect()
        return root_store().num_keys() - before, held() is None, is_attached()

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", recorder)
    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", recorder)
    answers = unwatched(program, backend=backend)
    assert [answer[1:] for answer in answers] == [(True, True)] * 2
    assert backend == "emulated" or answers[0][0] == 0  # whose calls go through the store
    assert "mesh-harness" not in capfd.readouterr().err


@pytest.mark.parametrize("backend", ["gloo", "emulated"])
def test_without_flight_recorder_it_keeps_its_own_record(backend, monkeypatch, capfd):
    def program():
        harness.attach(after=0.5, abort=True)
        groups = [dist.new_group(group_desc=name) for name in ("rows", "columns")]
        for group in [*groups, *groups[:: 1 - 2 * dist.get_rank()]]:
            dist.all_reduce(tensor := ones(), group=group)
            tensor.tolist()

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", "0")
    with pytest.raises(harness.RankDied, match="status 1"):
        unwatched(program, backend=backend)
    said = capfd.readouterr().err
    assert "Deadlock" in said
    assert "all_reduce #2 on columns [0, 1], float32[1], for rank 0" in said


def test_an_old_message_does_not_hide_a_deadlock(capfd):
    def program():
        harness.attach(after=0.5, abort=True)
        rank, groups = dist.get_rank(), [dist.new_group(), dist.new_group()]
        (dist.recv if rank else dist.send)(ones(), 1 - rank)
        total(groups[rank])

    with pytest.raises(harness.RankDied):
        unwatched(program)
    assert "Deadlock: 2 of 2" in capfd.readouterr().err


def test_a_call_in_flight_beside_a_pause_is_no_deadlock(capfd):
    def program():
        harness.attach(after=0.5, abort=True)
        groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * dist.get_rank()]
        work = total(groups[0], async_op=True)
        time.sleep(3)
        total(groups[1])
        return work.wait()

    assert unwatched(program) == [True, True]
    assert "Deadlock" not in capfd.readouterr().err


def test_the_abort_of_an_earlier_attempt_is_not_obeyed():
    def program():
        for number, notice in enumerate([{}, {"verdict": "old", "abort": ["0" * 8]}]):
            root_store().set(f"mesh-harness/attach/notice/{number}", json.dumps({"leader": "0" * 8} | notice))
        harness.attach(after=60, abort=True)
        monitor = harness.hangs.live.attach._monitor
        wait_until(lambda: "old" in monitor._told)
        return is_attached()

    assert unwatched(program) == [True, True]


def break_our_code():
    harness.hangs.live.attach._monitor._reader.read = None


def lose_the_store():
    wait_until(lambda: hasattr(harness.hangs.live.attach._monitor, "_board"))
    harness.hangs.live.attach._monitor._board._idle.shutdown(2)


def put_a_pickle_in_the_store():
    root_store().set("mesh-harness/attach/notice/0", b"cos\n_exit\n(I7\ntR.")


@pytest.mark.parametrize("trouble", [break_our_code, lose_the_store, put_a_pickle_in_the_store])
def test_trouble_switches_it_off_with_one_line(trouble, capfd):
    def program():
        if dist.get_rank() == 0:
            harness.attach(after=0.5, abort=True)
            trouble()
            work = total(async_op=True)
            threading.Thread(
                target=lambda: (wait_until(lambda: not is_attached()), root_store().set("off", ""))
            ).start()
            return work.wait()
        root_store().wait(["off"])
        return total(async_op=True).wait()

    assert unwatched(program) == [True, True]
    (line,) = capfd.readouterr().err.splitlines()
    assert "attach is switched off" in line


@pytest.mark.parametrize("after", [0, -1, "60", True, float("nan")])
def test_it_refuses_a_time_that_is_none(after):
    with pytest.raises(ValueError, match="seconds above 0"):
        harness.attach(after)


def test_it_knows_whether_this_torch_records_by_default():
    def program():
        total()
        dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
        return "gloo" in compat.flight_recorders(), bool(dump and pickle.loads(dump()).get("entries"))

    believed, found = unwatched(program)[0]
    assert believed == found
