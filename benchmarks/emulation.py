"""What emulated GPUs cost, with the race detector on."""

import functools
import statistics
import time

import psutil
import torch
from targets import meets
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness


def train_hsdp(alike):
    """`alike` leaves out what only GPUs get: the warm-up of NCCL's algorithms, and the foreach optimizer."""
    model = nn.Sequential(*(nn.Linear(64, 64, device=harness.device()) for _ in range(4)))
    mesh = harness.build_mesh(harness.plan_mesh(4, replicate=2), warm_up=not alike)
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False if alike else None)
    for _ in range(3):
        model(torch.ones(8, 64, device=harness.device())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def seconds(backend, alike):
    start = time.perf_counter()
    harness.run(train_hsdp, alike, world_size=4, backend=backend)
    return time.perf_counter() - start


def microseconds_an_op():
    tensor, times = torch.ones(16, device=harness.device()), []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(10_000):
            tensor + tensor
        times.append((time.perf_counter() - start) * 100)
    return statistics.median(times)


def megabytes_gained(steps):
    side, weight = torch.cuda.Stream(), torch.ones(16, device="cuda")
    for step in range(steps):
        with torch.cuda.stream(side):
            batch = torch.ones(16, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        weight += batch
        if step == steps // 10:
            before = psutil.Process().memory_info().rss
    return (psutil.Process().memory_info().rss - before) / 2**20


def milliseconds_a_product(dtype):
    matrix, times = torch.randn(512, 512, device="cuda").to(dtype), []
    for _ in range(21):
        start = time.perf_counter()
        matrix @ matrix
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def emulating(full):
    for alike, how in (False, "with each device's defaults"), (True, "with the same work on both"):
        pairs = [(seconds("emulated", alike), seconds("gloo", alike)) for _ in range(10)][1:]
        emulated, gloo = map(statistics.median, zip(*pairs, strict=True))
        print(f"a 4-rank HSDP test {how}: {emulated:.2f} s emulated, {gloo:.2f} s on gloo")
        yield meets("emulated / gloo", emulated / gloo, 1.3)
    alone = functools.partial(harness.run, world_size=1, timeout=600)
    pairs = [[alone(microseconds_an_op, backend=name)[0] for name in ("emulated", "gloo")] for _ in range(5)]
    emulated, cpu = map(statistics.median, zip(*pairs, strict=True))
    print(f"adding 16 floats: {emulated:.2f} us emulated, {cpu:.2f} us on the CPU")
    yield meets("emulated / CPU", emulated / cpu, 3)
    narrow, wide = (
        alone(milliseconds_a_product, dtype, backend="emulated")[0]
        for dtype in (torch.bfloat16, torch.float32)
    )
    yield meets("a product in bfloat16 / in float32", narrow / wide, 2)
    gained = alone(megabytes_gained, 100_000, backend="emulated")[0]
    yield meets("gained over 100,000 steps on two streams", gained, 2, " MB")
