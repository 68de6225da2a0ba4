"""A hang is a Deadlock that names the lines."""

import logging
import logging.handlers
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import yaml
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.parallel import DistributedDataParallel

import harness
from harness.hangs.rank import tasks
from tests.support.programs import assert_names_its_lines, cold_mesh, ones, total

HANGS = []


def hangs(world_size, backend=None):
    def register(program):
        HANGS.append(pytest.param(program, world_size, backend, id=program.__name__))
        return program

    return register


def linear():
    return nn.Linear(4, 4, device=harness.device())


@hangs(3)
def a_member_has_returned():
    if dist.get_rank() < 2:
        dist.barrier()  # <-


@hangs(3)
def a_member_has_destroyed_its_group():
    if dist.get_rank() < 2:
        total()  # <-
    dist.destroy_process_group()


@hangs(3)
def a_ring_of_groups():
    groups = [dist.new_group([rank, (rank + 1) % 3]) for rank in range(3)]
    total(groups[dist.get_rank()])  # <-
    total(groups[dist.get_rank() - 1])


@hangs(2, "gloo")
def both_send_first():
    dist.send(ones(), 1 - dist.get_rank())  # <-
    dist.recv(ones(), 1 - dist.get_rank())


@hangs(2, "gloo")
def tags_differ():
    if dist.get_rank():
        dist.recv(ones(), 0, tag=1)  # <-
    else:
        dist.send(ones(), 1, tag=2)  # <-


@hangs(3, "gloo")
def nobody_sends_to_a_receive_from_any():
    if dist.get_rank() == 0:
        dist.recv(ones())  # <-


@hangs(2, "gloo")
def a_batch_lacks_its_other_half():
    if dist.get_rank():
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(), 0)]):  # <-
            work.wait()  # <-


@hangs(2)
def async_work_is_waited_for_later():
    if dist.get_rank():
        work = total(async_op=True)  # <-
        work.wait()


@hangs(2)
def async_work_is_never_waited_for():
    if dist.get_rank():
        total(async_op=True)  # <-


@hangs(2, "gloo")
def a_future_is_waited_for():
    if dist.get_rank():
        future = total(async_op=True).get_future()  # <-
        future.wait()  # <-


@hangs(2)
def a_functional_collective_is_read():
    if dist.get_rank():
        functional.all_reduce(ones(), "sum", dist.group.WORLD).item()  # <-


@hangs(2)
def one_rank_reshards_a_dtensor():
    partial = DTensor.from_local(ones(4), cold_mesh(shard=2), [Partial()])
    if dist.get_rank():
        partial.redistribute(placements=[Shard(0)]).to_local().sum().item()  # <-


@hangs(4)
def one_rank_evaluates_an_fsdp_model():
    model = fully_shard(linear(), mesh=cold_mesh(replicate=2, shard=2))
    if dist.get_rank() == 0:
        model(ones(4))  # <-


@hangs(4)
def one_replica_skips_backward():
    loss = fully_shard(linear(), mesh=cold_mesh(replicate=2, shard=2))(ones(4)).sum()
    if dist.get_rank() < 2:
        loss.backward()  # <-


@hangs(2)
def ddp_inputs_are_uneven():
    model = DistributedDataParallel(linear())
    for _ in range(3 + dist.get_rank()):
        model(ones(4)).sum().backward()  # <-


@hangs(2)
def one_rank_gathers_objects():
    if dist.get_rank():
        dist.all_gather_object([None, None], "mine")  # <-


@hangs(2)
def one_rank_saves_a_checkpoint():
    if dist.get_rank() == 0:
        dcp.save({"weight": ones()}, checkpoint_id="checkpoint")  # <-


@hangs(3)
def the_root_of_a_broadcast_has_returned():
    if dist.get_rank():
        dist.broadcast(ones(), 0)  # <-


@hangs(4, "gloo")
def one_rank_makes_no_mesh():
    if dist.get_rank() != 3:
        cold_mesh(replicate=2, shard=2)  # <-


@hangs(2, "gloo")
def one_rank_has_counted_an_extra_group():
    if dist.get_rank():
        dist.new_group([1])
    dist.new_group([0, 1])  # <-


@hangs(2)
def a_long_timeout_is_no_excuse():
    group = dist.new_group(timeout=timedelta(minutes=5))
    if dist.get_rank():
        total(group)  # <-


@hangs(2, "gloo")
def a_joined_thread_waits():
    def work():
        total()  # <-

    if dist.get_rank():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()  # <-


@hangs(2, "gloo")
def a_pool_waits():
    if dist.get_rank():
        ThreadPoolExecutor().submit(total).result()  # <-


@hangs(3)
def a_bystander_sleeps():
    first, second = dist.new_group([0, 1]), dist.new_group([0, 1])
    if dist.get_rank() == 2:
        time.sleep(600)
    total(first if dist.get_rank() else second)  # <-


class Heartbeat(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.stop, self.beats = threading.Event(), []

    def run(self):
        while not self.stop.wait(0.05):
            self.beats.append(time.time())
            logging.getLogger(__name__).debug("alive")


@hangs(2)
def idle_threads_stand_by():
    def log_lines():
        while True:
            try:
                print(lines.get(timeout=0.1))
            except queue.Empty:
                time.sleep(0.1)

    lines, pool = queue.Queue(), ThreadPoolExecutor()
    pool.submit(int).result()
    Heartbeat().start()
    threading.Thread(target=log_lines, daemon=True).start()
    logging.handlers.QueueListener(queue.Queue()).start()
    batches = iter(torch.utils.data.DataLoader(torch.ones(8), num_workers=1))
    next(batches)
    if dist.get_rank():
        total()  # <-


class Trainer:
    def __init__(self):
        self.model, self.step = DistributedDataParallel(linear()), 0
        threading.Thread(target=self.log_progress, daemon=True).start()

    def log_progress(self):
        while True:
            yaml.safe_dump({"rank": dist.get_rank(), "step": self.step, "gpu": torch.cuda.is_available()})
            time.sleep(0.05)


@hangs(2, "gloo")
def a_trainer_logs_while_its_main_thread_waits_on_a_future():
    Trainer()
    if dist.get_rank():
        ThreadPoolExecutor().submit(total).result()  # <-


@pytest.mark.parametrize(("program", "world_size", "backend"), HANGS)
def test_is_a_deadlock(ranks, program, world_size, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(harness.Deadlock) as caught:
        ranks.run(program, world_size=world_size, backend=backend, timeout=30)
    assert_names_its_lines(caught.value, program)


@pytest.mark.parametrize("program", [ddp_inputs_are_uneven, one_rank_reshards_a_dtensor, a_pool_waits])
def test_waits_in_native_code_are_found_without_linuxs_task_files(ranks, program, tmp_path):
    def without_proc():
        tasks._TASKS = tmp_path / "absent"
        program()

    with pytest.raises(harness.Deadlock):
        ranks.run(without_proc, world_size=2, backend="gloo", timeout=30)


def test_the_watch_can_be_switched_off(ranks):
    with pytest.raises(harness.RunTimeout) as caught:
        ranks.run(a_member_has_returned, world_size=3, timeout=2, watch=False, backend="gloo")
    assert_names_its_lines(caught.value, a_member_has_returned)


def a_key_that_nobody_sets():
    if dist.get_rank() == 0:
        dist.distributed_c10d._get_default_store().get("ready")  # <-
    dist.barrier()


def beside_a_thread_that_polls_memory():
    class Monitor(threading.Thread):
        def run(self):
            while True:
                self.peak = max(torch.cuda.memory_allocated(), psutil.Process().memory_info().rss)
                time.sleep(0.2)

    Monitor(daemon=True).start()
    dist.recv(ones(), 0) if dist.get_rank() else dist.barrier()  # <-


def abandoned_on_a_group_with_a_short_timeout():
    group = dist.new_group(timeout=timedelta(seconds=20))
    if dist.get_rank():
        dist.all_reduce(ones(), group=group, async_op=True)  # <-


@pytest.mark.parametrize(
    "program",
    [a_key_that_nobody_sets, beside_a_thread_that_polls_memory, abandoned_on_a_group_with_a_short_timeout],
)
def test_is_proved(ranks, program):
    with pytest.raises(harness.Deadlock) as caught:
        ranks.run(program, timeout=15, backend="gloo")
    assert_names_its_lines(caught.value, program)


def test_two_threads_that_race_on_one_group_get_a_verdict_or_finish(ranks):
    def program():
        thread = threading.Thread(target=lambda: [dist.broadcast(ones(3), 0) for _ in range(20)])
        thread.start()
        for _ in range(20):
            dist.barrier()
        thread.join()

    for _ in range(5):
        try:
            assert ranks.run(program, timeout=15, backend="gloo") == [None, None]
        except harness.Mismatch as error:
            assert "different operations" in str(error)
