"""What it costs to ask whether Llama 3 8B fits, beside torch's own FSDPMemTracker."""

import contextlib
import resource
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from targets import meets
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import harness

WIDTH, HIDDEN, HEAD, WORDS, LAYERS, LENGTH = 4096, 14336, 128, 128256, 32, 2048


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, count * HEAD, bias=False) for count in (32, 8, 8))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.out, self.down = (nn.Linear(size, WIDTH, bias=False) for size in (WIDTH, HIDDEN))

    def forward(self, x):
        normal = self.norms[0](x)
        heads = (layer(normal).unflatten(2, (-1, HEAD)).transpose(1, 2) for layer in self.heads)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        normal = self.norms[1](x := x + self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


def two_steps(with_tracker):
    """Seconds, and the process's peak in GB."""
    if with_tracker:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    mesh, start = init_device_mesh(harness.device().type, (dist.get_world_size(),)), time.perf_counter()
    with FakeTensorMode() if with_tracker else contextlib.nullcontext():
        blocks = [Block() for _ in range(LAYERS)]
        model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS, bias=False))
        for part in *blocks, model:
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tokens = torch.randint(WORDS, (1, LENGTH), device=mesh.device_type)
        with FSDPMemTracker(model, optimizer) if with_tracker else contextlib.nullcontext() as tracker:
            for _ in range(2):
                F.cross_entropy(model(tokens)[0].float(), tokens[0]).backward()
                optimizer.step()
                optimizer.zero_grad()
                if tracker:
                    tracker.reset_mod_stats()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def on_shapes(gpus):
    options = {"backend": "emulated", "shapes_only": True, "only_ranks": "0", "nodes": gpus // 8}
    return harness.run(two_steps, False, world_size=gpus, timeout=600, **options)[0]


def sizing(full):
    (ours, gigabytes), (many, _) = on_shapes(8), on_shapes(128)
    ((theirs, _),) = harness.run(two_steps, True, world_size=1, backend="gloo", watch=False, timeout=600)
    print(f"two steps of Llama 3 8B: {ours:.1f} s on shapes, {theirs:.1f} s under FSDPMemTracker")
    yield meets("shapes only / FSDPMemTracker", ours / theirs, 0.5)
    yield meets("that rank's memory", gigabytes, 1, " GB")
    yield meets("one rank of 128 / one of 8", many / ours, 1.3)
