"""CUDA graphs. A capture computes its kernels, to learn their shapes, and then puts back what they wrote.

A replay runs the same kernels on the same memory, and is one access to all of it on the current stream.
"""

import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness._torch import cuda
from harness._torch.patches.cuda import provide
from harness.emulation.runtime import native
from harness.emulation.unsupported import GPU_REFUSES
from harness.emulation.workers import run_later

Uses = Sequence[tuple[Tensor, bool]]  # each with whether it is written
_pool_numbers = itertools.count(1)
capturing: "CUDAGraph | None" = None


def new_pool() -> tuple[int, int]:
    return 0, next(_pool_numbers)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._release: Callable[[], object] = lambda: None
        self.reset()

    def reset(self) -> None:
        self._release()
        self._nodes: list[tuple[Callable[[int], object], torch.Generator | None]] = []
        self._uses: dict[tuple[Any, ...], bool] = {}  # which keep no memory, as a graph does not
        self._before: dict[
            int, tuple[Tensor, Tensor | None]
        ] = {}  # on the host; None, if the capture made it
        self._other_streams: set[Any] = set()
        self._pool: tuple[int, int] | None = None

    def capture_begin(self, pool: Any = None, *modes: Any, **options: Any) -> None:
        global capturing
        if self._pool or capturing:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph, or another is capturing."
            )
        self._stream = torch.cuda.current_stream()
        if not self._stream.stream_id:
            raise RuntimeError(f"CUDA graphs must be captured on a non-default stream. {GPU_REFUSES}")
        native.synchronize()
        self._pool, capturing = pool or new_pool(), self
        allocator = native.allocator(self._stream.device_index)
        allocator.use_pool(self._pool[1], 1)
        self._release = weakref.finalize(self, allocator.use_pool, self._pool[1], -1)
        self._blocks_before = native.blocks_made()
        native.begin_capture(self._stream, self._pool[1])

    def keep(self, uses: Uses) -> None:
        """Before a kernel writes to them."""
        with cuda.without_modes(), torch.no_grad():
            for tensor, is_written in uses:
                if is_written and tensor.numel() and not native.is_large(tensor.nbytes, tensor.dtype):
                    host = native.on_host(tensor) if tensor.is_cuda else tensor
                    if (start := host.untyped_storage().data_ptr()) not in self._before:
                        whole = torch.empty(0, dtype=host.dtype, device="cpu").set_(host.untyped_storage())
                        is_new = native.serial_of(tensor) > self._blocks_before
                        self._before[start] = whole, None if is_new else whole.clone()

    def add(self, kernel: Callable[[int], object], generator: Any, uses: Uses, stream: Any = None) -> None:
        self._nodes.append((kernel, generator))
        self._other_streams |= {stream} - {None}
        self.keep(uses)
        for tensor, is_written in uses:
            view = weakref.ref(tensor.untyped_storage()), tensor.dtype, tensor.storage_offset()
            key = (*view, tensor.shape, tensor.stride())
            self._uses[key] = is_written or self._uses.get(key, False)

    def capture_end(self) -> None:
        global capturing
        if capturing is not self or torch.cuda.current_stream() != self._stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        capturing, is_joined = None, native.end_capture()
        native.synchronize()
        with cuda.without_modes(), torch.inference_mode():
            for whole, before in self._before.values():
                if before is not None:
                    whole.copy_(before)
                elif whole.is_floating_point():  # it holds no result until a replay
                    whole.fill_(math.nan)
        self._before.clear()
        if not self._nodes:
            warnings.warn("The CUDA Graph is empty. Was it captured on the wrong stream?", stacklevel=2)
        if not is_joined:
            raise RuntimeError(f"CUDA error: capturing stream has unjoined work. {GPU_REFUSES}")

    def replay(self) -> None:
        if not self._pool or capturing is self:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        sides: tuple[list[Tensor], list[Tensor]] = [], []
        with cuda.without_modes():
            for (reference, dtype, *layout), is_written in self._uses.items():
                if (storage := reference()) is not None and storage.nbytes():
                    view = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
                    sides[is_written].append(view)
        stream = torch.cuda.current_stream(self._stream.device_index)
        seeded = [(kernel, native.draw_seed(source) if source else 0) for kernel, source in self._nodes]
        for other in self._other_streams:  # a communicator's calls keep their order
            native.follow(stream, other)
        ticket = native.enqueue(stream, "a CUDA graph", *sides)
        for other in self._other_streams:
            native.follow(other, stream)
        run_later(ticket, lambda: [kernel(seed) for kernel, seed in seeded])

    def pool(self) -> tuple[int, int]:
        if not self._pool:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def instantiate(self) -> None:
        """A replay needs no preparation."""

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A replay draws from each kernel's own generator anyway."""


def before_captured_kernel(uses: Uses) -> None:
    if capturing:
        capturing.keep(uses)


def capture_kernel(kernel: Callable[[int], object], generator: Any, uses: Uses) -> None:
    if capturing:
        capturing.add(kernel, generator, uses)


def _is_capturing() -> bool:
    return bool(capturing and native.is_captured(torch.cuda.current_stream()))


def install() -> None:
    provide(CUDAGraph=CUDAGraph, graph_pool_handle=new_pool, is_current_stream_capturing=_is_capturing)
