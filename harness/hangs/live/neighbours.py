"""Knows when the rank before or after this one has died, if it runs on the same Linux host.

Silence proves nothing: a rank that holds the GIL is silent too. Only the kernel can say that a process
is gone. Ranks learn each other's process ids by connecting once to a socket that has no file.
"""

import contextlib
import hashlib
import os
import socket
import struct
import sys

import psutil


class Neighbours:
    def __init__(self, job: object, rank: int) -> None:
        """`job` is equal on all ranks of one job."""
        self._rank, self._processes = rank, dict[int, psutil.Process | None]()
        self._prefix = "\0mesh-harness-" + hashlib.sha256(repr(job).encode()).hexdigest()[:32]
        # One for each side, so that whoever connects need not say who it is.
        self._listeners: dict[int, socket.socket] = {}
        for other in (rank - 1, rank + 1) if sys.platform == "linux" else ():
            listener = self._listeners[other] = socket.socket(socket.AF_UNIX)
            listener.setblocking(False)
            with contextlib.suppress(OSError):  # the name is taken, or the other has not come yet
                listener.bind(self._name(rank, other))
                listener.listen(1)
                with socket.socket(socket.AF_UNIX) as link:
                    link.setblocking(False)
                    link.connect(self._name(other, rank))
                    # If it is gone already, its children keep the socket of an earlier attempt.
                    if process := _peer_of(link):
                        self._processes[other] = process

    def _name(self, owner: int, guest: int) -> str:
        return f"{self._prefix}-{owner}-{guest}"

    def dead(self) -> list[int]:
        for other, listener in self._listeners.items():
            with contextlib.suppress(OSError), listener.accept()[0] as link:
                self._processes[other] = _peer_of(link)
        return [rank for rank, process in self._processes.items() if not (process and _is_alive(process))]

    def close(self) -> None:
        for listener in self._listeners.values():
            listener.close()


def _peer_of(link: socket.socket) -> psutil.Process | None:
    """None if it is gone."""
    pid, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid() or not pid:
        raise PermissionError("the peer is another user's, or is in another container")
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process if _is_alive(process) else None
    return None


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
