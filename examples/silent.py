"""A loop with a planted fault: it never leaves no_sync, so each rank trains a model of its own."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with model.no_sync():
    model(torch.full((1, 1), 1.0 + dist.get_rank())).backward()
optimizer.step()
