"""Frees a rank that cannot be killed from a wait, by breaking the connections of its groups."""

import contextlib
import os
import socket
from typing import Any

import psutil

from harness.intercept import chain


def _connected() -> set[tuple[int, object, object]]:
    process: Any = psutil.Process()
    listed = getattr(process, "net_connections", None) or process.connections  # renamed in psutil 6
    return {(found.fd, found.laddr, found.raddr) for found in listed("tcp") if found.raddr}


class Connections(chain.Interceptor):
    """Notes the sockets that appear while a group is being made. gloo has no abort of its own."""

    def __init__(self) -> None:
        self._made: set[tuple[int, object, object]] = set()

    def create(self, creation: chain.Creation) -> chain.After:
        before = _connected()
        return lambda _: self._made.update(_connected() - before)

    def break_all(self) -> None:
        for descriptor, _, _ in self._made & _connected():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                connection.shutdown(socket.SHUT_RDWR)
