"""Speed and memory, each as a ratio to a peer in the same run. Exits 1 if a target is missed."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch
import torch.distributed as dist
from audit import auditing
from commands import crashing, wrapping
from emulation import emulating
from floor import empty_hook, microseconds_a_collective, noting_hook
from shapes import sizing
from stalls import attaching, explaining, polling
from targets import meets
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness

SUITES = Path(__file__).parent / "suites"
SUITE_SIZE = 50
PAIRS = 51
ROUNDS = 3  # of every suite in turn, so that the machine's drift falls on all
SLOW_SAMPLE = 3  # tests of the peers that take seconds each; the rest is extrapolated unless --full


def seconds(function, *args, **settings):
    start = time.perf_counter()
    harness.run(function, *args, backend="gloo", **settings)
    return time.perf_counter() - start


def time_suite(file, tests):
    """The median of each further test, and the whole suite with its start-up."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "junit.xml")
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-c",
            os.devnull,
            "-p",
            "no:cacheprovider",
            f"--junitxml={report}",
            file,
        ]
        loopback = "lo" if sys.platform == "linux" else "lo0"
        environment = os.environ | {
            "BENCH_TESTS": str(tests),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": loopback,
        }
        start = time.perf_counter()
        result = subprocess.run(command, cwd=SUITES, env=environment, capture_output=True, text=True)
        whole = time.perf_counter() - start
        if result.returncode:
            sys.exit(result.stdout + result.stderr)
        further = statistics.median(
            [float(case.get("time")) for case in ElementTree.parse(report).iter("testcase")][1:]
        )
    return further, whole + further * (SUITE_SIZE - tests)


def launching(full):
    slow = SUITE_SIZE if full else SLOW_SAMPLE
    plans = {
        "ranks.run": ("with_fixture.py", SUITE_SIZE),
        "the marker": ("with_marker.py", SUITE_SIZE),
        "mp.spawn": ("with_spawn.py", slow),
        "MultiProcessTestCase": ("with_test_case.py", slow),
        "MultiProcContinuousTest": ("with_continuous.py", SUITE_SIZE),
    }
    further, whole = {}, {}
    rounds = [{name: time_suite(*plan) for name, plan in plans.items()} for _ in range(1 if full else ROUNDS)]
    for name, (_, tests) in plans.items():
        further[name], whole[name] = map(
            statistics.median, zip(*(times[name] for times in rounds), strict=True)
        )
        note = "" if tests == SUITE_SIZE else f" (extrapolated from {tests})"
        print(f"{name:<24} further test {further[name]:6.3f} s, whole suite {whole[name]:6.1f} s{note}")
    ours, peers = list(plans)[:2], list(plans)[2:]
    for name in ours:
        yield meets(
            f"mp.spawn / {name}, each further test", further["mp.spawn"] / further[name], 40, at_least=True
        )
        yield meets(
            f"{name} / the best peer, whole suite", whole[name] / min(whole[peer] for peer in peers), 1
        )


def train(steps):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    mesh = harness.build_mesh(harness.plan_mesh(4, replicate=2))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(torch.ones(8, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def preloading(full):
    warm = statistics.median(seconds(train, 1, world_size=4) for _ in range(5))
    cold = min(seconds(train, 1, world_size=4, start_method="spawn") for _ in range(2))
    print(f"an FSDP2 step test: {warm:.2f} s forked, {cold:.2f} s with cold imports")
    yield meets("forked / cold", warm / cold, 0.25)


def megabytes_of_every_rank():
    dist.barrier()
    server = psutil.Process().parent()
    used = (
        sum(process.memory_full_info().pss for process in [server, *server.children()])
        if dist.get_rank() == 0
        else 0
    )
    dist.barrier()
    return used / 2**20


def scaling(full):
    sizes = 8, 16, 32, 64
    rounds = [{size: seconds(dist.barrier, world_size=size) for size in sizes} for _ in range(7)]
    times = {size: statistics.median(times[size] for times in rounds) for size in sizes}
    print("a barrier test: " + ", ".join(f"{taken:.2f} s on {size} ranks" for size, taken in times.items()))
    yield meets("time for each rank, at 64 / at 8", (times[64] / 64) / (times[8] / 8), 2)
    yield meets(
        "PSS of 64 ranks and their server",
        harness.run(megabytes_of_every_rank, world_size=64, backend="gloo")[0],
        1500,
        " MB",
    )


def on_and_off(measure, **switched_off):
    """Each pair is taken back to back, so that drift falls on both."""
    pairs = [(measure(), measure(**switched_off)) for _ in range(PAIRS)]
    off = statistics.median(off for _, off in pairs)
    return off + statistics.median(on - off for on, off in pairs), off


def watching(full):
    # The watch on files would keep the hooks in place on both sides.
    on, off = on_and_off(functools.partial(seconds, train, 5, world_size=4, file_races="off"), watch=False)
    print(f"an FSDP2 training test: {on:.3f} s watched, {off:.3f} s not")
    yield meets("added by the watch", 100 * (on / off - 1), 10, "%")
    for size in 1, 2:  # with more ranks than cores, each would also wait out its peers' overhead
        timed = functools.partial(
            harness.run, microseconds_a_collective, world_size=size, backend="gloo", file_races="off"
        )
        ways = (None, False), (empty_hook, False), (noting_hook, False), (None, True)
        rounds = [[timed(hook, watch=watch)[0] for hook, watch in ways] for _ in range(PAIRS)]
        bare = statistics.median(times[0] for times in rounds)
        empty, noting, watched = (
            statistics.median(times[way] - times[0] for times in rounds) for way in (1, 2, 3)
        )
        print(f"an all_reduce in a world of {size}: {bare:.0f} us")
        print(f"       added by an empty hook: {empty:.0f} us; by one that reads the call: {noting:.0f} us")
        yield meets("added by the watch", watched, 100, " us")


def watching_files(full):
    on, off = on_and_off(functools.partial(seconds, train, 5, world_size=4), file_races="off")
    print(f"an FSDP2 training test: {on:.3f} s with its files watched, {off:.3f} s without")
    yield meets("added by the watch on files", 100 * (on / off - 1), 2, "%")


def verdicts(full):
    faults = {"a deadlock": (int, 1), "an exception": (lambda: 1 / 0, 2), "a crash": (os.abort, 2)}
    for name, (fault, limit) in faults.items():
        times = []
        for _ in range(5):
            start = time.perf_counter()
            try:
                seconds(lambda act: act() if dist.get_rank() == 2 else dist.barrier(), fault, world_size=4)
            except (harness.RunError, ZeroDivisionError):
                times.append(time.perf_counter() - start)
        yield meets(f"the slowest report of {name}, launch included", max(times), limit, " s")


def main():
    parts = {
        part.__name__: part
        for part in (
            launching,
            preloading,
            scaling,
            watching,
            verdicts,
            emulating,
            sizing,
            auditing,
            attaching,
            polling,
            explaining,
            wrapping,
            watching_files,
            crashing,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--full", action="store_true", help=f"run all {SUITE_SIZE} tests of the slow peers")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    seconds(int)  # starts the fork server
    results = [met for name in arguments.only or parts for met in parts[name](arguments.full)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
