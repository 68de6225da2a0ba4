"""Emulated GPUs. Past their set-up, everything here is NCCL's own code."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from harness._torch.without_import import flight_recorder_on
from harness._util.errors import BackendUnavailable
from harness.emulation import build
from harness.runtime.backends.nccl import Nccl
from harness.runtime.backends.protocol import RankSettings


class Emulated(Nccl):
    name, label = "emulated", "emulated GPUs"
    caveat = "This ran on emulated GPUs."
    preload = ("harness.emulation.preload",)

    def describe(self) -> str:
        return "emulated GPUs, one for each rank, on the CPU"

    def refuse(self, world_size: int, share_gpu: bool) -> None:
        try:
            build.ensure(lambda text: print(text, file=sys.__stderr__, flush=True))
        except build.CannotEmulate as error:
            raise BackendUnavailable(str(error)) from None

    def reserve(self, world_size: int) -> AbstractContextManager[list[dict[str, str]]]:  # type: ignore[override]
        return nullcontext([flight_recorder_on() | {"CUDA_VISIBLE_DEVICES": ""}] * world_size)

    def set_up(self, settings: RankSettings, tell: Callable[[Any], None]) -> None:
        from harness.emulation import process
        from harness.emulation.findings import Teller

        process.install()
        count = int(
            os.environ.get("MESH_HARNESS_GPUS") or os.environ.get("LOCAL_WORLD_SIZE") or process.USUAL_COUNT
        )
        teller = Teller(tell, settings.stream_races)
        process.configure(count, teller, settings.gpu_memory, settings.stream_races != "off")

    def peak_memory(self) -> int:
        from harness.emulation import process

        return process.peak_memory()
