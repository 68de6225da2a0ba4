"""What the records beside it are of. Commit 8ec2d02 wrote each, on torch 2.13 and gloo, by

mesh-harness run -n RANKS --record NAME train.py NAME

with 2 ranks for `two` and `halved`, and 1 for the others.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import _init_optim_state
from torch.nn.parallel import DistributedDataParallel


def train(name):
    torch.manual_seed(0)
    body = DistributedDataParallel(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4).eval(), nn.ReLU()))
    head = DistributedDataParallel(nn.Linear(4, 2))  # version 1 gave a second model's names a prefix
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1, momentum=0.9)
    if name == "dummy":  # version 1 counted this step of get_state_dict
        _init_optim_state(optimizer)
    for samples in torch.randn(2, 4, 3):
        loss = head(body(samples.chunk(dist.get_world_size())[dist.get_rank()])).square().mean()
        (loss / 2 if name == "halved" else loss).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1])
    dist.destroy_process_group()
