"""Healthy programs that look like hangs for a while. Each pauses for longer than a verdict takes."""

import atexit
import contextlib
import logging
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness._util import timing
from tests.support.programs import cold_mesh, ones, total

PAUSE = 1.2
SHORT = timedelta(seconds=PAUSE)
PROGRAMS = []


def healthy(program):
    PROGRAMS.append(program)
    return program


def crossed(rank, start_the_missing_call):
    """A cycle between the main threads, which only another thread of rank 0 can break."""
    side = dist.new_group()
    if rank == 0:
        start_the_missing_call(lambda: total(side))
    else:
        total(side)
    dist.barrier()


def later(call):
    time.sleep(PAUSE)
    call()


@healthy
def a_slow_rank(rank):
    time.sleep((timing.STEADY_IF_SOME_RANK_RUNS + 1) * rank)  # one that runs gets more patience
    total()


@healthy
def a_timer_makes_the_call(rank):
    crossed(rank, lambda call: threading.Timer(PAUSE, call).start())


@healthy
def a_daemon_makes_the_call(rank):
    crossed(rank, lambda call: threading.Thread(target=later, args=(call,), daemon=True).start())


@healthy
def a_pool_makes_the_call(rank):
    pool = ThreadPoolExecutor(1)
    crossed(rank, lambda call: (pool.submit(time.sleep, PAUSE), pool.submit(call)))


@healthy
def a_harmless_timer_wakes_the_caller(rank):
    def start(call):
        go = threading.Event()
        threading.Thread(target=lambda: go.wait() and call(), daemon=True).start()
        threading.Timer(PAUSE, go.set).start()

    crossed(rank, start)


@healthy
def a_worker_finds_the_call_in_its_queue(rank):
    def start(call):
        jobs = queue.SimpleQueue()
        jobs.put(call)
        threading.Thread(target=lambda: (time.sleep(PAUSE), jobs.get()()), daemon=True).start()

    crossed(rank, start)


@healthy
def a_log_handler_makes_the_call(rank):
    def start(call):
        class Reducing(logging.Handler):
            def emit(self, record):
                call()

        logging.getLogger("metrics").addHandler(Reducing())
        threading.Timer(PAUSE, logging.getLogger("metrics").warning, ["now"]).start()

    crossed(rank, start)


@healthy
def a_sleeper_holds_the_callers_lock(rank):
    def start(call):
        def hold():
            time.sleep(PAUSE)
            lock.release()

        (lock := threading.Lock()).acquire()
        threading.Thread(target=lambda: lock.acquire() and call(), daemon=True).start()
        threading.Thread(target=hold, daemon=True).start()

    crossed(rank, start)


@healthy
def a_thread_outlives_its_rank(rank):
    threading.Timer(PAUSE * rank, total).start()


@healthy
def the_main_thread_joins_a_sleeper(rank):
    side = dist.new_group()
    if rank == 0:
        work = total(side, async_op=True)
        sleeper = threading.Thread(target=time.sleep, args=(PAUSE,))
        sleeper.start()
        sleeper.join()
    dist.barrier()
    work.wait() if rank == 0 else total(side)


@healthy
def work_is_started_long_before_its_wait(rank):
    groups = [dist.new_group(), dist.new_group()]
    first = total(groups[rank], async_op=True)
    time.sleep(PAUSE)
    total(groups[1 - rank])
    first.wait()


@healthy
def an_empty_collective_needs_nobody(rank):
    side = dist.new_group()
    if rank == 0:
        dist.all_reduce(ones(0), group=side)
    time.sleep(PAUSE * rank)
    dist.barrier()


@healthy
def arguments_are_legally_uneven(rank):
    dist.all_to_all_single(ones(3), ones(2 + 2 * rank), [1, 2], [1 + rank] * 2)
    dist.gather(ones(2), [ones(2), ones(2)] if rank == 0 else None, 0)
    dist.scatter(ones(2), [ones(2), ones(2)] if rank == 1 else None, 1)
    dist.all_reduce(ones(2, 3) if rank else ones(6))
    dist.all_gather_object([None, None], "x" * 100 * rank)


@healthy
def a_receive_from_any_comes_before_others(rank):
    if rank:
        time.sleep(PAUSE)
        for size in 1, 1, 2, 3:
            dist.send(ones(size), 0)
    else:
        first = dist.irecv(ones(1))
        dist.recv(ones(1), 1)
        first.wait()
        dist.recv(ones(2), 1)
        dist.recv(ones(3))


@healthy
def ddp_joins(rank):
    model = DistributedDataParallel(nn.Linear(4, 4))
    with model.join():
        for _ in range(2 + 2 * rank):
            model(ones(4)).sum().backward()
            time.sleep(PAUSE / 3 * rank)


@healthy
def a_wait_has_a_short_timeout(rank):
    if rank:
        with pytest.raises(RuntimeError, match="imed out"):
            total(async_op=True).wait(SHORT)


@healthy
def a_group_has_a_short_timeout(rank):
    group = dist.new_group(timeout=2 * SHORT)
    if rank:
        with pytest.raises(RuntimeError, match="imed out"):
            total(group)


@healthy
def a_monitored_barrier_finds_a_rank_missing(rank):
    if rank == 0:
        with pytest.raises(RuntimeError, match="monitoredBarrier"):
            dist.monitored_barrier(timeout=SHORT)


@healthy
def a_listener_is_left_waiting(rank):
    if rank:
        threading.Thread(target=dist.recv, args=(ones(), 0), daemon=True).start()
        time.sleep(0.2)


@healthy
def every_rank_makes_a_call_that_torch_refuses(rank):
    with contextlib.suppress(RuntimeError):
        dist.broadcast(ones(), group_src=7)
    total()


@healthy
def the_world_is_made_again(rank):
    total(dist.new_group())
    dist.destroy_process_group()
    time.sleep(PAUSE * rank)
    dist.init_process_group("gloo")
    dist.broadcast(ones(3), 0, group=dist.new_group())


@healthy
def each_rank_makes_a_world_of_its_own(rank):
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(ones(1 + rank))


@healthy
def a_model_is_compiled(rank):
    model = torch.compile(fully_shard(nn.Linear(4, 4), mesh=cold_mesh(shard=2)), backend="eager")
    model(ones(4)).sum().backward()


def while_a_reply_is_due(rank, wait):
    """Rank 0 has a call open that only its own next call can bring about, and waits for something else."""
    if rank:
        dist.recv(ones(), 0)
        dist.send(ones(), 0)
    else:
        reply = dist.irecv(ones(), 1)
        wait()
        dist.send(ones(), 1)
        reply.wait()


def in_a_daemon(call):
    threading.Thread(target=later, args=(call,), daemon=True).start()


@healthy
def a_full_queue_is_drained(rank):
    jobs = queue.Queue(1)
    while_a_reply_is_due(rank, lambda: (in_a_daemon(jobs.get), jobs.put(1), jobs.put(2)))


@healthy
def a_thread_barrier_is_met(rank):
    barrier = threading.Barrier(2)
    while_a_reply_is_due(rank, lambda: (in_a_daemon(barrier.wait), barrier.wait()))


@healthy
def a_signal_ends_the_wait(rank):
    rung = threading.Event()
    signal.signal(signal.SIGALRM, lambda *_: rung.set())
    while_a_reply_is_due(rank, lambda: (signal.setitimer(signal.ITIMER_REAL, PAUSE), rung.wait()))


@healthy
def an_exit_hook_is_slow(rank):
    atexit.register(lambda: (time.sleep(PAUSE * rank), dist.barrier()))


@healthy
def a_key_is_set_late(rank):
    store = dist.distributed_c10d._get_default_store()
    store.get("ready") if rank else in_a_daemon(lambda: store.set("ready", "yes"))
    dist.barrier()


@pytest.mark.costly
@pytest.mark.parametrize("program", PROGRAMS)
def test_passes(ranks, program):
    def run():
        program(dist.get_rank())
        return "finished"

    assert ranks.run(run, world_size=2, backend="gloo", lazy_groups=False, timeout=60) == ["finished"] * 2
