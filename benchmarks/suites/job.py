"""A small DDP job that saves safely and resumes, on GPUs if it sees any."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
batches = torch.randn(30, 2, 64, 256)[:, dist.get_rank()]
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).to(device)
)
state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
latest = max(Path("out").glob("step-??"), default=None)
for name, part in state.items() if latest else ():
    part.load_state_dict(torch.load(latest / name, map_location="cpu"))
for step in range(int(latest.name[-2:]) if latest else 0, 30):
    model(batches[step].to(device)).square().mean().backward()
    state["optimizer"].step()
    model.zero_grad()
    if step % 10 == 9 and dist.get_rank() == 0:
        (folder := Path("out/unfinished")).mkdir(parents=True, exist_ok=True)
        for name, part in state.items():
            torch.save(part.state_dict(), folder / name)
        folder.rename(f"out/step-{step + 1}")
dist.barrier()  # on gloo, a rank that exits straight after backward may abort
dist.destroy_process_group()
