"""Three ranks with a hang: `planted.py HANG BACKEND`. A line ends in the hangs whose reports name it."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import harness
from harness.runtime import backends
from harness.runtime.options import Options


def ones(size=4):
    return torch.ones(size, device="cuda" if dist.get_backend() == "nccl" else "cpu")


def skipped(rank):
    pair = dist.new_group([0, 2], group_desc="pair")
    for step in range(3):
        if (step, rank) != (2, 0):
            dist.all_reduce(loss := ones())  # skipped
        if rank != 1:
            dist.all_reduce(loss, group=pair)  # skipped
        loss.tolist()


def crossed(rank, warm=True):
    groups = [dist.new_group([0, 2], group_desc=name) for name in ("rows", "columns")]
    for group in groups * (warm and rank != 1):
        dist.all_reduce(tensor := ones(), group=group)
        tensor.tolist()
    for group in groups[:: 1 - rank or 1] * (rank != 1):
        dist.all_reduce(tensor := ones(), group=group)  # crossed first_use


def first_use(rank):
    crossed(rank, warm=False)


def mismatch(rank):
    if rank == 1:
        dist.broadcast(ones(), 0)  # mismatch
    else:
        dist.all_reduce(ones())  # mismatch


def killed(rank):
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(loss := ones())  # killed
    loss.tolist()


def pause(rank):
    """Rank 0 sleeps, and then works with rank 2 while rank 1 waits."""
    pair = dist.new_group([0, 2])
    time.sleep(4 * (rank == 0))
    dist.barrier()
    for _ in range(20 * (rank != 1)):
        dist.all_reduce(ones(), group=pair)
        time.sleep(0.2)


def dump_once_stuck(rank):
    time.sleep(1.5)
    name = "_dump_nccl_trace" if dist.get_backend() == "nccl" else "_dump_fr_trace"
    if dump := getattr(torch._C._distributed_c10d, name, None):
        Path("dumps").mkdir(exist_ok=True)
        Path("dumps", f"trace_{rank}").write_bytes(dump())


if __name__ == "__main__":
    hang, backend = sys.argv[1:]
    if backend == "emulated":
        backends.named(backend).set_up(Options(), lambda finding: None)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if backend == "gloo" else "nccl")
    harness.attach(after=1, abort=True)
    dist.barrier()
    threading.Thread(target=dump_once_stuck, args=[dist.get_rank()], daemon=True).start()
    globals()[hang](dist.get_rank())
    dist.barrier()
    dist.destroy_process_group()
