"""NCCL on real GPUs."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from harness._torch.transports import NCCL
from harness._torch.without_import import flight_recorder_on
from harness._util.errors import BackendUnavailable, TooFewGpus
from harness.emulation.usage import Usage
from harness.runtime.backends import gpus
from harness.runtime.backends.protocol import RankSettings


class Nccl:
    name, label = "nccl", "NCCL"
    caveat = ""
    preload: tuple[str, ...] = ()
    transport = NCCL

    def describe(self) -> str:
        found = gpus.find()
        devices = f"devices {', '.join(found.usable)}; {found.versions}"
        return f"NCCL on {len(found.usable)} x {found.model} ({devices})"

    def refuse(self, world_size: int, share_gpu: bool) -> None:
        found = gpus.find()
        if not found.usable:
            raise BackendUnavailable(
                f"nccl was asked for, but there is no usable GPU: {found.problem or 'none is visible'}"
            )
        if world_size > len(found.usable) and not share_gpu:
            raise TooFewGpus(f"needs {world_size} GPUs, and this machine has {len(found.usable)}")

    @contextlib.contextmanager
    def reserve(self, world_size: int) -> Iterator[list[dict[str, str]]]:
        usable = gpus.find().usable
        with gpus.borrowed(usable, min(world_size, len(usable))) as held:
            yield [
                flight_recorder_on() | rank_environment(rank, world_size, held) for rank in range(world_size)
            ]

    def set_up(self, settings: RankSettings, tell: Callable[[Any], None]) -> None:
        import torch

        if settings.gpu_memory:
            device = int(os.environ["LOCAL_RANK"])
            share = settings.gpu_memory / torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)

    def peak_memory(self) -> Usage | None:
        import torch

        if not torch.cuda.is_initialized():
            return None
        return Usage(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())

    def make_world(self, store: Any, rank: int, world_size: int, device_id: bool) -> None:
        import torch

        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        bound = device if device_id else None
        torch.distributed.init_process_group(
            "nccl", store=store, rank=rank, world_size=world_size, device_id=bound
        )

    def drain(self) -> None:
        import torch

        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def abort(self) -> None:
        from harness._torch import c10d

        c10d.abort_every_group()

    def pause_allocator(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def flight_record(self) -> dict[str, Any] | None:
        from harness._torch import compat

        return compat.flight_recorder_dump()


def rank_environment(rank: int, world_size: int, devices: Sequence[str]) -> dict[str, str]:
    if len(devices) >= world_size:
        return {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
    # NCCL refuses two ranks of one host on one GPU, so ranks that share each pose as a node.
    return {
        "CUDA_VISIBLE_DEVICES": devices[rank % len(devices)],
        "NCCL_HOSTID": f"mesh-harness-{rank}",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GROUP_WORLD_SIZE": str(world_size),
        **dict.fromkeys(("GROUP_RANK", "NODE_RANK"), str(rank)),
    }
