"""A fork of ours that starts the command on each node, and ends all that is left of it, however we end."""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from harness._util import timing
from harness.runtime.local.wire import Channel

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
_PASSED_ON = signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


class Keeper:
    """Make it before any thread."""

    def __init__(
        self, command: Sequence[str], environments: Sequence[dict[str, str]], folder: Path, output: int | None
    ) -> None:
        near, far = socket.socketpair()
        self.statuses: dict[int, int] = {}  # by node, in the order of their ends; negative for a signal
        self.signals: list[int] = []
        if (pid := os.fork()) == 0:
            try:
                near.close()
                _keep(Channel(far), command, environments, folder, output)
            finally:
                os._exit(0)
        far.close()
        self._pid, self.channel = pid, Channel(near)
        started = self.channel.receive()
        if isinstance(started, OSError):
            self.close()
            raise started
        self._commands: list[int] = started

    def hear(self) -> None:
        self.statuses.update(self.channel.drain())

    @contextlib.contextmanager
    def passing_signals_on(self) -> Iterator[None]:
        def pass_on(number: int, frame: object) -> None:
            self.signals.append(number)
            if number not in (signal.SIGINT, signal.SIGQUIT) or not _has_the_terminal():
                for node, pid in enumerate(self._commands):
                    if node not in self.statuses:
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(pid, number)

        before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def close(self) -> None:
        if self.channel.socket.fileno() >= 0:
            with contextlib.suppress(OSError):
                self.channel.send("end")
            os.waitpid(self._pid, 0)
            self.channel.socket.close()


def _has_the_terminal() -> bool:
    """Then its keys signal the command too."""
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _keep(
    channel: Channel,
    command: Sequence[str],
    environments: Sequence[dict[str, str]],
    folder: Path,
    output: int | None,
) -> None:
    if sys.platform == "linux":  # torchrun's ranks are sessions of their own, and may lose their parent
        ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_orphan = True
    try:
        try:
            children = [
                subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL if node or output else None,
                    stdout=output,
                    stderr=output,
                    close_fds=False,
                )
                for node, environment in enumerate(environments)
            ]
        except OSError as error:
            is_orphan = False
            channel.send(error)
            return
        os.setpgid(0, 0)  # the command stays in the caller's group, and this outlives a kill of that
        channel.send(pids := [child.pid for child in children])
        while not select.select([channel.socket], [], [], timing.POLL)[0]:
            with contextlib.suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] in pids:
                        channel.send((pids.index(ended[0]), os.waitstatus_to_exitcode(ended[1])))
        is_orphan = not channel.socket.recv(1)
    finally:
        while left := psutil.Process().children(recursive=True):
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(ChildProcessError):
                os.wait()
        if is_orphan:
            shutil.rmtree(folder, ignore_errors=True)
