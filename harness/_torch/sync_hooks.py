"""The hooks that torch has for its own sanitizer. They tell of a wait's start, and not of its end."""

import functools
from collections.abc import Callable

import torch
from torch.cuda import _gpu_trace


def on_wait(callback: Callable[..., None]) -> None:
    """Its first argument says whether the host waits for the whole device."""
    _gpu_trace.register_callback_for_stream_synchronization(functools.partial(callback, False))
    _gpu_trace.register_callback_for_event_synchronization(functools.partial(callback, False))
    _gpu_trace.register_callback_for_device_synchronization(functools.partial(callback, True))
    torch._C._activate_gpu_trace()
