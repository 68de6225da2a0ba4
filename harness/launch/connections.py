"""Frees a rank that cannot be killed from a wait, by breaking the connections of its groups."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

import psutil
import torch.distributed as dist

from harness.watch import tap


def _connected() -> set[tuple[int, object, object]]:
    process: Any = psutil.Process()
    listed = getattr(process, "net_connections", None) or process.connections  # renamed in psutil 6
    return {(found.fd, found.laddr, found.raddr) for found in listed("tcp") if found.raddr}


class Connections(tap.Listener):
    """Notes the sockets that appear while a group is being made. gloo has no abort of its own."""

    def __init__(self) -> None:
        self._made: set[tuple[int, object, object]] = set()

    def create(self, creation: tap.Creation, proceed: Callable[[], Any]) -> Any:
        before = _connected()
        made = proceed()
        self._made |= _connected() - before
        return made

    def break_all(self, abort_nccl: bool) -> None:
        for descriptor, _, _ in self._made & _connected():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                connection.shutdown(socket.SHUT_RDWR)
        if abort_nccl:
            with contextlib.suppress(RuntimeError, AssertionError, ValueError):  # already gone
                dist.distributed_c10d._abort_process_group()
