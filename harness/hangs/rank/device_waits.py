"""Sees the host wait for a GPU, in whatever way: `item`, `print`, `if tensor`, a copy or a synchronize."""

import functools
import sys
import threading
from types import FrameType
from typing import Any, NamedTuple

import torch

from harness._torch import sync_hooks


class DeviceWait(NamedTuple):
    place: tuple[int, int]  # the identity of a frame, and its instruction
    whole_device: bool


count = 0
_latest: dict[int, DeviceWait] = {}  # by thread
_querying = threading.Lock()
_captures = 0


def _note(whole_device: bool, *handle: int) -> None:
    global count
    count += 1
    if frame := sys._getframe(1).f_back:  # past torch's loop over the callbacks
        _latest[threading.get_ident()] = DeviceWait((id(frame), frame.f_lasti), whole_device)


def of(thread: int, frame: FrameType) -> DeviceWait | None:
    """The wait that this thread has not moved on from."""
    wait = _latest.get(thread)
    return wait if wait and wait.place == (id(frame), frame.f_lasti) else None


def is_done(marker: Any) -> bool:
    if isinstance(marker, torch.Future):
        return bool(marker.done())
    with _querying:  # from any thread, a query would spoil the capture of a CUDA graph
        return not _captures and bool(marker.query())


def _count_captures(change: int) -> None:
    global _captures
    with _querying:
        _captures += change


@functools.cache
def install() -> None:
    sync_hooks.on_wait(_note)
    sync_hooks.on_capture(_count_captures)
