"""A torchrun-style script with a planted fault: rank 2 never logs its loss."""

import torch
import torch.distributed as dist


def log_metrics(loss):
    dist.all_reduce(loss)


dist.init_process_group("gloo")
if dist.get_rank() != 2:
    log_metrics(torch.ones(128))
