"""What the audit adds to training."""

import statistics
import time
import timeit

import psutil
import torch
import torch.distributed as dist
from targets import meets
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import harness

TOKENS = 2048  # of a step, over both ranks


def steps(width, layers, count):
    """Yields after each."""
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(layers))
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(1024, width), *blocks, nn.Linear(width, 1024)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    for _ in range(count):
        tokens = torch.randint(1024, (8, min(width, TOKENS // 16)))
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield sum(map(torch.numel, model.parameters()))


def seconds_a_step():
    *times, (_, parameters) = ends = [(time.perf_counter(), size) for size in steps(512, 3, 7)]
    return statistics.median(b - a for (a, _), (b, _) in zip(times, ends[1:], strict=True)), parameters


def megabytes_gained(count):
    """By a rank and its supervisor, after the first fifth."""
    processes = psutil.Process(), psutil.Process().parent().parent()
    used = [sum(each.memory_info().rss for each in processes) for _ in steps(8, 1, count)]
    return (used[-1] - used[count // 5]) / 2**20


def seconds_in_backward(parameters):
    """Of a step in which each parameter has an optimizer of its own."""
    model = nn.Sequential(*(nn.LayerNorm(32) for _ in range(parameters // 2)))
    optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for each in optimizers:
        each.register_post_accumulate_grad_hook(step)
    return statistics.median(timeit.repeat(lambda: model(torch.randn(4, 32))[0, 0].backward(), number=1))


def auditing(full):
    settings = {"world_size": 2, "backend": "gloo", "timeout": 600}
    pairs = [[harness.run(seconds_a_step, audit=on, **settings)[0] for on in (True, False)] for _ in range(5)]
    on, off = (statistics.median(time for time, _ in side) for side in zip(*pairs, strict=True))
    print(f"a step of {pairs[0][0][1]:,} parameters on {TOKENS} tokens: {on:.3f} s audited, {off:.3f} s not")
    yield meets("added by the audit", 100 * (on / off - 1), 5, "%")
    few, many = (harness.run(seconds_in_backward, n, audit=True, world_size=1)[0] for n in (100, 800))
    yield meets("a parameter's cost in backward, among 800 against 100", many / few / 8, 1.5, "x")
    gained = harness.run(megabytes_gained, 3000, audit=True, **settings)[0]
    yield meets("gained over 3,000 audited steps", gained, 5, " MB")
