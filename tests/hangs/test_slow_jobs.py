"""`abort=True` never ends a job that is only slow, and still ends one that cannot go on."""

import ctypes
import hashlib
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import harness
from tests.support.programs import ones, total

LONG = 5  # seconds: ten times `after`, and time for an inquiry to end


class SlowSamples:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        time.sleep(LONG / 5)
        return index


def load():
    list(torch.utils.data.DataLoader(SlowSamples()))


def load_in_a_worker():
    list(torch.utils.data.DataLoader(SlowSamples(), num_workers=2))


def hold_the_gil():
    ctypes.PyDLL(None).sleep(2 * LONG)


def compute():
    """One native call, which keeps a core busy."""
    start = time.perf_counter()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**5)
    hashlib.pbkdf2_hmac("sha256", b"", b"", int(10**5 * LONG / (time.perf_counter() - start)))


def wait_for_a_lock():
    (lock := threading.Lock()).acquire()
    threading.Timer(LONG, lock.release).start()
    lock.acquire()  # which is no .wait() for a call


def wait_for_a_future():
    future = torch.futures.Future()
    threading.Thread(target=lambda: (time.sleep(LONG), future.set_result(1))).start()
    future.wait()


def wait_for_a_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, LONG).result()


def wait_for_a_child():
    subprocess.run(["sleep", str(LONG)], check=True)


def spin():
    end = time.monotonic() + LONG
    while time.monotonic() < end:
        pass


def sleep_in_backward():
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda context, tensor: tensor.clone())
        backward = staticmethod(lambda context, gradient: (time.sleep(LONG), gradient)[1])

    Slow.apply(ones().requires_grad_()).sum().backward()


def late(slow):
    """Rank 1 waits in a collective."""
    if dist.get_rank() == 0:
        slow()
    dist.all_reduce(tensor := ones())
    tensor.tolist()


def crossing(slow):
    """Each rank starts a call that the other comes to only afterwards."""
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        total(group)
    first, second = groups[:: 1 - 2 * dist.get_rank()]
    works = [dist.all_reduce(ones(), group=first, async_op=True)]
    slow()
    works.append(dist.all_reduce(ones(), group=second, async_op=True))
    for work in works:
        work.wait()


def attached(job, *arguments, backend):
    def program():
        harness.attach(after=0.5, abort=True)
        dist.barrier()
        job(*arguments)
        dist.barrier()

    return harness.run(program, world_size=2, backend=backend, watch=False, timeout=90)


WAYS = [load, load_in_a_worker, hold_the_gil, compute, wait_for_a_lock, wait_for_a_future, wait_for_a_pool]
WAYS += [wait_for_a_child, spin, sleep_in_backward]
USUAL = {(late, load, "gloo"), (crossing, wait_for_a_lock, "emulated")}


@pytest.mark.parametrize(
    ("job", "slow", "backend"),
    [
        pytest.param(
            job, slow, backend, marks=[] if (job, slow, backend) in USUAL else pytest.mark.full_matrix
        )
        for job in (late, crossing)
        for slow in WAYS
        for backend in ("gloo", "emulated")
    ],
)
def test_a_slow_job_finishes(job, slow, backend, capfd):
    attached(job, slow, backend=backend)
    said = capfd.readouterr().err
    assert [word for word in ("Deadlock", "ends here", "switched off") if word in said] == []
    assert ("the wait is over" in said) == ("Suspected hang" in said)
    assert job is crossing or "Suspected hang" in said
    assert (job, slow) != (late, load) or "In a data loader: rank 0" in said


def in_a_wait(group):
    dist.all_reduce(tensor := ones(), group=group, async_op=True).wait()
    tensor.tolist()


def in_a_future(group):
    dist.all_reduce(ones(), group=group, async_op=True).get_future().wait()


def in_a_comparison(group):
    dist.all_reduce(tensor := ones(), group=group)
    assert tensor.sum() > 0


def in_a_synchronize(group):
    work = dist.all_reduce(ones(), group=group, async_op=True)
    torch.cuda.synchronize()
    return work


@pytest.mark.parametrize(
    ("stuck", "backend"),
    [
        (in_a_wait, "emulated"),
        (in_a_future, "gloo"),
        pytest.param(in_a_wait, "gloo", marks=pytest.mark.full_matrix),
        pytest.param(in_a_comparison, "emulated", marks=pytest.mark.full_matrix),
        pytest.param(in_a_synchronize, "emulated", marks=pytest.mark.full_matrix),
    ],
)
def test_a_deadlock_is_ended(stuck, backend, capfd):
    def job():
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:
            total(group)
        stuck(groups[dist.get_rank()])

    with pytest.raises(harness.RankDied, match="status 1"):
        attached(job, backend=backend)
    assert "Deadlock: 2 of 2" in capfd.readouterr().err
