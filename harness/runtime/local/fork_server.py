"""The fork server: it imports once, then forks on request and reports how each child ends."""

import atexit
import contextlib
import gc
import os
import selectors
import signal
import socket
import sys
import threading
from importlib import import_module

from harness.runtime.local import child, hugepages, lifeline
from harness.runtime.local.wire import Channel
from harness.runtime.messages import Exited, Forked, Ready
from harness.runtime.rank import exiting

_MOST_DESCRIPTORS = 16
_BUSY_AFTER_FORKS = 16  # huge pages cost a copy of the heap, which a few runs would not repay


def forking(channel: Channel, modules: tuple[str, ...]) -> None:
    for module in modules:
        try:
            import_module(module)
        except Exception as error:
            channel.send(Ready(f"importing {module} raised {type(error).__name__}: {error}"))
            return
        if problem := unsafe_to_fork():
            channel.send(Ready(f"importing {module} {problem}, which a fork would not survive"))
            return
    serve(channel)


def spawning(channel: Channel, modules: tuple[str, ...]) -> None:
    serve(channel, fresh_interpreters=True)


def unsafe_to_fork() -> str | None:
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized():
        return "initialised CUDA"
    if torch.get_num_threads() > 1:
        return "gave torch several threads"
    if torch.distributed.is_initialized():
        return "made a process group"
    # A pytest plugin's own thread, such as pytest-rerunfailures', serves the caller and not the ranks.
    homes = [
        getattr(getattr(thread, "_target", None), "__module__", None) for thread in threading.enumerate()[1:]
    ]
    return None if all(str(home).startswith("pytest_") for home in homes) else "started a thread"


def serve(channel: Channel, fresh_interpreters: bool = False) -> None:
    if not fresh_interpreters:
        import_module("harness.runtime.local.rank_main").prepare()
    for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[entry]  # that folder may exist by the time that a rank looks
    gc.collect()
    gc.freeze()  # or a rank's first full collection would copy every page
    _Server(channel, fresh_interpreters).run()
    atexit._run_exitfuncs()


class _Server:
    def __init__(self, channel: Channel, fresh_interpreters: bool) -> None:
        self._channel, self._fresh_interpreters = channel, fresh_interpreters
        self._children: dict[int, tuple[int, Channel]] = {}  # by pid: its tag, and whom to tell
        self._woken, self._waker = socket.socketpair()
        self._selector = selectors.PollSelector()
        self._forks = 0
        self._on_small_pages = [] if fresh_interpreters else hugepages.heap_pieces()

    def run(self) -> None:
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for connection in self._woken, self._channel.socket:
            self._selector.register(connection, selectors.EVENT_READ)
        self._channel.send(Ready())
        while True:
            has_chores = self._forks >= _BUSY_AFTER_FORKS and self._on_small_pages
            ready = self._selector.select(0 if has_chores else None)
            if has_chores and not ready:
                hugepages.collapse(self._on_small_pages.pop())  # one at a time, so that no run waits
            for key, _ in ready:
                if key.fileobj is self._woken:
                    self._woken.recv(4096)
                    self._reap()
                    continue
                tag, descriptors, _, _ = socket.recv_fds(self._channel.socket, 4, _MOST_DESCRIPTORS)
                if not tag:
                    return
                self._fork(int.from_bytes(tag, "big"), descriptors)

    def _fork(self, tag: int, descriptors: list[int]) -> None:
        status = Channel(socket.socket(fileno=descriptors[0]))
        standard, rest = descriptors[1:4], descriptors[4:]
        pid = os.fork()
        if pid == 0:
            try:
                self._forget(status)
                self._become_child(standard, rest)
            finally:
                os._exit(1)
        for descriptor in standard + rest:
            os.close(descriptor)
        self._forks += 1
        self._children[pid] = tag, status
        with contextlib.suppress(OSError):  # the run may be over already
            status.send(Forked(tag, pid))

    def _forget(self, status: Channel) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        exiting.forget_the_servers_hooks()
        for channel in status, self._channel, *(channel for _, channel in self._children.values()):
            channel.socket.close()
        self._woken.close()
        self._waker.close()

    def _become_child(self, standard: list[int], rest: list[int]) -> None:
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
            os.close(descriptor)
        if self._fresh_interpreters:
            for descriptor in rest:
                os.set_inheritable(descriptor, True)
            os.execv(sys.executable, child.command(rest))
        child.begin(rest)

    def _reap(self) -> None:
        while self._children:
            pid, state = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if pid in self._children:
                lifeline.kill_group(pid)  # DataLoader workers and the like
                tag, status = self._children.pop(pid)
                with contextlib.suppress(OSError), status.socket:
                    status.send(Exited(tag, os.waitstatus_to_exitcode(state)))
