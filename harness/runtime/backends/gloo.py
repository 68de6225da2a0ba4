"""gloo on the CPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from harness._torch.transports import GLOO


class Gloo:
    name = label = "gloo"
    caveat = ""
    preload: tuple[str, ...] = ()
    transport = GLOO

    def describe(self) -> str:
        return "gloo on the CPU"

    def refuse(self, world_size: int, share_gpu: bool) -> None:
        pass

    def reserve(self, world_size: int) -> AbstractContextManager[list[dict[str, str]]]:
        return nullcontext([{"CUDA_VISIBLE_DEVICES": ""}] * world_size)  # or Composer would pick a GPU

    def set_up(self, settings: object, tell: object) -> None:
        pass

    def peak_memory(self) -> None:
        pass

    def make_world(self, store: Any, rank: int, world_size: int, device_id: bool) -> None:
        import torch.distributed as dist

        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)

    def drain(self) -> None:
        pass

    def abort(self) -> None:
        pass

    def pause_allocator(self) -> AbstractContextManager[None]:
        return nullcontext()

    def flight_record(self) -> None:
        pass
