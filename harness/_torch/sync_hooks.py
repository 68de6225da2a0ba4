"""The hooks that torch has for its own sanitizer. They tell of a wait's start, and not of its end."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.cuda import _gpu_trace

from harness._torch.patches.distributed import CAPTURE_BEGIN, CAPTURE_END


def on_wait(callback: Callable[..., None]) -> None:
    """Its first argument says whether the host waits for the whole device."""
    _gpu_trace.register_callback_for_stream_synchronization(functools.partial(callback, False))
    _gpu_trace.register_callback_for_event_synchronization(functools.partial(callback, False))
    _gpu_trace.register_callback_for_device_synchronization(functools.partial(callback, True))
    torch._C._activate_gpu_trace()


def on_capture(callback: Callable[[int], None]) -> None:
    """It gets 1 and -1. The wrappers are not the watch's own code, whose waits would not count."""
    begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

    def capture_begin(*args: Any, **kwargs: Any) -> None:
        callback(1)
        begin(*args, **kwargs)

    def capture_end(*args: Any, **kwargs: Any) -> None:
        try:
            end(*args, **kwargs)
        finally:
            callback(-1)

    CAPTURE_BEGIN.replace(capture_begin)
    CAPTURE_END.replace(capture_end)
