"""Emulated GPUs. Past their set-up, everything here is NCCL's own code."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from harness._torch.without_import import flight_recorder_on
from harness._util.errors import BackendUnavailable
from harness.emulation import REAL_GPUS, build
from harness.emulation.usage import Usage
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
        return nullcontext([flight_recorder_on() | {"CUDA_VISIBLE_DEVICES": "", REAL_GPUS: ""}] * world_size)

    def set_up(self, settings: RankSettings, tell: Callable[[Any], None]) -> None:
        from harness.emulation import peaks, process
        from harness.emulation.findings import Reporter
        from harness.training.rank import PROBES
        from harness.training.rules.memory import SteadyMemory

        PROBES[SteadyMemory.name] = peaks.holdings
        process.install()
        count = int(
            os.environ.get("MESH_HARNESS_GPUS") or os.environ.get("LOCAL_WORLD_SIZE") or process.USUAL_COUNT
        )
        reporter = Reporter(tell, settings.stream_races, settings.ignore_race)
        process.configure(count, reporter, settings, os.environ.get("MESH_HARNESS_NODE_FOLDER"))

    def pause_allocator(self) -> AbstractContextManager[None]:
        from harness.emulation import memory

        return memory.paused()

    def peak_memory(self) -> Usage | None:
        from harness.emulation import peaks

        return peaks.finish()
