"""What `attach` costs a healthy job, and how `explain` scales beside torch's own torchfrtrace."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from targets import meets
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness
from harness.hangs.live.board import Board

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.dumps import hsdp, write

CALLS, CULPRIT, RANKS = 2000, 11, 4096
TORCHFRTRACE = "torch.distributed.flight_recorder.fr_trace"  # nox shares torch, but not its scripts


def seconds_a_step(attached):
    if attached:
        harness.attach()
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    for module in [*model, model]:
        fully_shard(module)
    optimizer, times = torch.optim.AdamW(model.parameters()), []
    for _ in range(60):
        times.append(time.perf_counter())
        model(torch.ones(64, 256)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return (times[-1] - times[10]) / 49


def attaching(full):
    def step(attached):
        return harness.run(seconds_a_step, attached, world_size=2, backend="gloo", watch=False)[0]

    pairs = [(step(True), step(False)) if turn % 2 else (step(False), step(True))[::-1] for turn in range(31)]
    print(f"an FSDP2 step: {1000 * statistics.median(off for _, off in pairs):.1f} ms without attach")
    yield meets("added by attach", 100 * (statistics.median(on / off for on, off in pairs) - 1), 2, "%")


def percent_of_a_core():
    """The store's share of a core while 4,096 ranks poll it, each through a client of its own."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    serve = (
        "import torch.distributed as d; s = d.TCPStore('127.0.0.1', 0, None, True); print(s.port); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-uc", serve], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        job = dist.TCPStore("127.0.0.1", int(server.stdout.readline()))
        boards = [Board(job, RANKS) for _ in range(RANKS)]
        for board in boards:
            board.read(is_stalled=False)
        used, start = sum(psutil.Process(server.pid).cpu_times()[:2]), time.perf_counter()
        for turn, board in enumerate(boards * 5, 1):
            time.sleep(max(0, start + turn * board.period / RANKS - time.perf_counter()))
            board._asked_at = -board.period
            board.read(is_stalled=False)
        used, taken = sum(psutil.Process(server.pid).cpu_times()[:2]) - used, time.perf_counter() - start
        assert not any(board.lost for board in boards)
        server.communicate(b"\n")
    print(f"{RANKS} ranks ask the store {5 * RANKS / taken:.0f} times a second")
    print(100 * used / taken)


def polling(full):
    # torch would ask DNS for the name of each connection, and a lost answer costs 5 s.
    quietly = os.environ | {"RES_OPTIONS": "attempts:0", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    command = sys.executable, "-c", "import stalls; stalls.percent_of_a_core()"
    rate, used = subprocess.check_output(
        command, cwd=Path(__file__).parent, env=quietly, text=True
    ).splitlines()
    print(rate)
    yield meets("of one core, in the store", float(used), 5, "%")


def measured(*command):
    """Its seconds, its peak megabytes and its output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output, (_, _, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    return time.perf_counter() - start, usage.ru_maxrss / 1024, output


def explaining(full):
    taken = {}
    for size in 256, 1024, 4096:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), ((rank, hsdp(rank, size, CALLS - 2, CULPRIT)) for rank in range(size)))
            taken[size], megabytes, report = measured(sys.executable, "-m", "harness", "explain", folder)
            assert f"rank {CULPRIT} never came" in report, report
            print(f"{size} ranks: {taken[size]:.1f} s, {megabytes:.0f} MB, {len(report.splitlines())} lines")
            if size == 256:
                peer, used, said = measured(sys.executable, "-m", TORCHFRTRACE, folder)
                print(f"torchfrtrace: {peer:.1f} s, {used:.0f} MB. It says:")
                print(
                    *[line for line in said.splitlines() if "Culprit" in line or "Not all" in line][:4],
                    sep="\n",
                )
                yield meets("explain / torchfrtrace, at 256 ranks", taken[size] / peer, 0.04)
    yield meets("time for each rank, at 4,096 / at 1,024", taken[4096] / taken[1024] / 4, 1.25)
    yield meets("memory at 4,096 ranks", megabytes, 2000, " MB")
