"""What `exec`, the watch on files and a crash test cost, beside the same job without them."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from targets import meets

JOB = str(Path(__file__).with_name("suites") / "job.py")
HARNESS = sys.executable, "-m", "harness"
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
TORCHRUN += "--nproc-per-node=2", JOB


def timed(*command):
    """Its seconds and its output, in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        start, loopback = time.perf_counter(), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, cwd=folder, env=loopback, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return time.perf_counter() - start, done.stdout + done.stderr


def wrapping(full):
    pairs = [(timed(*HARNESS, "exec", "--", *TORCHRUN)[0], timed(*TORCHRUN)[0]) for _ in range(7)]
    print(f"a DDP job under torchrun: {statistics.median(bare for _, bare in pairs):.1f} s on gloo")
    yield meets(
        "under exec / on gloo without us", statistics.median(ours / bare for ours, bare in pairs), 1.3
    )


def crashing(full):
    cold = statistics.median(timed(*HARNESS, "exec", "--", *TORCHRUN)[0] for _ in range(3))
    for way, command in {"run": ["-n2", "--backend=emulated", JOB], "exec": ["--", *TORCHRUN]}.items():
        taken, said = timed(*HARNESS, way, "--crash-test=out", *command)
        kills, restarts = re.search(r"(\d+) of \d+ possible kills tried, by (\d+) restarts", said).groups()
        print(
            f"{way}: {kills} kills by {restarts} restarts in {taken:.1f} s. A cold launch takes {cold:.1f} s"
        )
        yield meets(f"a crash point under {way} / two cold launches", taken / int(kills) / (2 * cold), 0.2)
