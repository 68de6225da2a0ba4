"""A user's small job, to plant faults in."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard


class Net(nn.Module):
    def __init__(self, middle=None, tied=False):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(5, 5), middle or nn.Tanh(), nn.Linear(5, 5)
        if tied:
            self.last.weight = self.first.weight
        self.register_buffer("offset", torch.zeros(5))

    def forward(self, rows):
        return self.last(self.middle(self.first(rows))).float() + self.offset


def shard(model, mesh):
    fully_shard(model, mesh=mesh)


JOB = {
    "model": Net,
    "batches": list(torch.randn(2, 8, 5, generator=torch.Generator().manual_seed(0))),
    "loss": lambda model, rows: (model(rows) - rows).square().mean(),
    "parallelize": shard,
    "seed": 0,
}
