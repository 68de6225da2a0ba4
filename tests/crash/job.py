"""A job that saves into out/ in one of many ways, and resumes from there: `job.py WAY [FAULT]`."""

import os
import shutil
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

way, fault, out = sys.argv[1], sys.argv[2:], Path("out/saves" if "nested" in sys.argv else "out")
rank = int(os.environ.get("RANK", 0))
torch.cuda.set_device(rank)
if "unseeded" not in fault:
    torch.manual_seed(0)
else:
    torch.seed()
batches, model = torch.randn(6, 2, 4, 8), torch.nn.Linear(8, 8).cuda()
barrier = dist.barrier if "RANK" in os.environ else lambda: None
if "RANK" in os.environ:
    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=torch.device("cuda", rank))
    model, saving_group = torch.nn.parallel.DistributedDataParallel(model), dist.new_group(backend="gloo")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def everything():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "lr": scheduler.state_dict()}


def restore(state):
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    if "forgets" not in fault:
        scheduler.load_state_dict(state["lr"])


def sync(path):
    os.fsync(descriptor := os.open(path, os.O_RDONLY))
    os.close(descriptor)


def one_file(step):
    if rank == 0:
        out.mkdir(parents=True, exist_ok=True)
        part = out / ("state" if "in-place" in fault else "part")
        torch.save((step, everything()), part)  # in-place
        if "syncs" in fault:
            sync(part)
        if "deletes" in fault:
            (out / "state").unlink(missing_ok=True)  # deletes
        part.replace(out / "state")
        if "syncs" in fault:
            sync(out), sync(".")


def from_one_file():
    if "opens-to-add" in fault:  # which makes the file if it is missing, as a database does
        out.mkdir(exist_ok=True)
    elif not (out / "state").exists():
        return 0
    with (out / "state").open("a+b" if "opens-to-add" in fault else "rb") as file:
        if "opens-to-add" in fault and not file.tell():
            return 0
        file.seek(0)
        step, state = torch.load(file, map_location="cpu")
    restore(state)
    return step


def shards(step):
    (folder := out / str(step)).mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(model.state_dict(), folder / f"{rank}.safetensors")
    torch.save(everything(), folder / f"{rank}.part")
    (folder / f"{rank}.part").replace(folder / f"{rank}.pt")
    if "no-barrier" not in fault:
        barrier()
    if rank == 0:
        (folder / "done").touch()  # no-barrier
    if rank == 0 and "cleans" in fault:
        shutil.rmtree(out / str(step - 2), ignore_errors=True)


def from_shards():
    if not (found := max(out.glob(f"*/{rank}.pt" if "own-newest" in fault else "*/done"), default=None)):
        return 0
    weights = safetensors.torch.load_file(found.with_name(f"{rank}.safetensors"))
    restore(torch.load(found.with_name(f"{rank}.pt"), map_location="cpu") | {"model": weights})
    return int(found.parent.name)


def asynchronous(step):
    saving = dcp.async_save(everything(), checkpoint_id=out / str(step), process_group=saving_group)
    if "no-wait" not in fault:
        saving.result()
    if rank == 0:
        out.mkdir(exist_ok=True)
        (out / f"{step}.done").touch()  # no-wait
    saving.result()


def from_asynchronous():
    if not (done := max(out.glob("*.done"), default=None)):
        return 0
    dcp.load(state := everything(), checkpoint_id=out / done.stem)
    restore(state)
    return int(done.stem)


start = 0 if "needs-a-flag" in fault and "--resume" not in fault else globals()[f"from_{way}"]()
barrier()
for step in range(start, 6):
    model(batches[step, rank].cuda()).square().mean().backward()
    optimizer.step(), optimizer.zero_grad(), scheduler.step()
    if step in (1, 3):
        globals()[way](step + 1)
        barrier()
