"""Many launches with random faults. Exits 1 on a wrong verdict, or if anything grows."""

import argparse
import contextlib
import ctypes
import gc
import io
import multiprocessing
import os
import queue
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import harness


def reduce():
    dist.all_reduce(torch.ones(2, 2))


def woken_through(make):
    """A healthy rank, whose call waits for a thread that makes none."""
    wait, wake = make()
    threading.Timer(0.4, wake).start()
    wait()
    reduce()


def a_queue():
    return (inbox := queue.Queue()).get, lambda: inbox.put(None)


def a_barrier():
    return (barrier := threading.Barrier(2)).wait, barrier.wait


def a_signal():
    signal.signal(signal.SIGUSR1, lambda *_: event.set())
    return (event := threading.Event()).wait, lambda: os.kill(os.getpid(), signal.SIGUSR1)


def beside_a_monitor():
    class Monitor(threading.Thread):
        def run(self):
            while psutil.virtual_memory():
                time.sleep(0.05)

    Monitor(daemon=True).start()


def after_a_child_fails():
    (child := multiprocessing.get_context("fork").Process(target=sys.exit, args=[3])).start()
    child.join()
    assert child.exitcode == 3
    reduce()


def late_thread():
    reduce()
    threading.Timer(0.1, os._exit, [5]).start()


# What the culprit does in place of the others' all_reduce, the error, and how the report names it.
FAULTS = {
    "none": (reduce, None, ""),
    "woken by a queue": (lambda: woken_through(a_queue), None, ""),
    "woken by a barrier": (lambda: woken_through(a_barrier), None, ""),
    "woken by a signal": (lambda: woken_through(a_signal), None, ""),
    "a child's status": (after_a_child_fails, None, ""),
    "late thread": (late_thread, harness.RankDied, "rank {rank} of {size} exited"),
    "hang beside a monitor": (beside_a_monitor, harness.Deadlock, "for rank {rank}"),
    "unset key": (
        lambda: dist.distributed_c10d._get_default_store().get("k"),
        harness.Deadlock,
        "in the store",
    ),
    "memory order": (lambda: dist.all_reduce(torch.ones(2, 2).t()), harness.Mismatch, "memory order"),
    "exception": (lambda: 1 / 0, ZeroDivisionError, "Raised on rank {rank} of"),
    "segfault": (
        lambda: ctypes.string_at(0),
        harness.RankDied,
        "rank {rank} of {size} was killed by SIGSEGV",
    ),
    "kill": (
        lambda: os.kill(os.getpid(), signal.SIGKILL),
        harness.RankDied,
        "rank {rank} of {size} was killed by SIGKILL",
    ),
    "exit": (lambda: os._exit(0), harness.RankDied, "rank {rank} of {size} exited"),
    "hang": (int, harness.Deadlock, "for rank {rank}"),
    "mismatch": (lambda: dist.all_reduce(torch.ones(3)), harness.Mismatch, "float32[3]"),
}
ALLOWED_GROWTH = {"processes": 0, "descriptors": 0, "temporary files": 0, "megabytes": 10}


def program(act, culprit, calls_before):
    for _ in range(calls_before):
        dist.barrier()
    act() if dist.get_rank() == culprit else reduce()
    return dist.get_rank()


def wrong_verdict(fault, draw):
    act, expected, words = FAULTS[fault]
    size = draw.randint(2, 4)
    culprit = draw.randrange(size)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            values = harness.run(
                program, act, culprit, draw.randrange(3), world_size=size, backend="gloo", timeout=30
            )
    except Exception as error:
        report = "\n".join([str(error), *getattr(error, "__notes__", ())])
        return None if type(error) is expected and words.format(rank=culprit, size=size) in report else report
    return None if expected is None and values == list(range(size)) else f"returned {values}"


def resources(folder):
    gc.collect()
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "processes": len(processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "temporary files": len(list(Path(folder).rglob("*"))),
        "megabytes": round(sum(process.memory_info().rss for process in processes) / 2**20),
    }


def growth_over_collectives(count):
    """Megabytes that a rank and its supervisor gain after the first tenth."""
    tensor, processes = torch.ones(1), [psutil.Process(), psutil.Process().parent().parent()]
    for index in range(count):
        dist.all_reduce(tensor)
        if index == count // 10:
            before = sum(process.memory_info().rss for process in processes)
    return (sum(process.memory_info().rss for process in processes) - before) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=2000)
    parser.add_argument("--collectives", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw, tried, wrong = random.Random(arguments.seed), Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = tempfile.tempdir = folder
        for fault in FAULTS:
            wrong_verdict(fault, draw)  # fills the caches
        before = resources(folder)
        for launch in range(arguments.launches):
            fault = draw.choice(list(FAULTS))
            tried[fault] += 1
            if problem := wrong_verdict(fault, draw):
                wrong += 1
                print(f"launch {launch}, {fault}: {problem}", flush=True)
        after = resources(folder)
        print(f"{wrong} wrong verdicts in {dict(tried)}\nbefore: {before}\nafter:  {after}", flush=True)
        grown = [name for name, allowed in ALLOWED_GROWTH.items() if after[name] > before[name] + allowed]
        if count := arguments.collectives:
            gained = harness.run(growth_over_collectives, count, world_size=1, backend="gloo", timeout=3600)[
                0
            ]
            print(f"{gained:.1f} MB gained over {count} watched collectives")
            grown += ["the watch"] * (gained > ALLOWED_GROWTH["megabytes"])
    return 1 if wrong or grown else 0


if __name__ == "__main__":
    sys.exit(main())
