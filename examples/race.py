"""A CUDA script with a planted fault: it does not wait for its all_reduce."""

import torch
import torch.distributed as dist

dist.init_process_group("nccl")
loss = torch.ones(4, device=f"cuda:{dist.get_rank()}")
work = dist.all_reduce(loss, async_op=True)
mean = loss / 2
