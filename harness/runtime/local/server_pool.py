"""The caller's handles on fork servers: started on demand, kept, and replaced when they die.

The root server is a fresh interpreter that has imported torch. Others are forked from it and
prepare more, so one test's preloads never reach another's ranks.
"""

import atexit
import contextlib
import logging
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from pathlib import Path

from harness._util import timing
from harness._util.errors import RunError
from harness.files import shim
from harness.runtime import command, limits
from harness.runtime.local import child
from harness.runtime.local.lifeline import Lifeline
from harness.runtime.local.wire import Channel
from harness.runtime.messages import Start

_log = logging.getLogger(__name__)

_TORCH = (
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "harness.mesh.build",
    "harness.intercept.warm",
)
_FORK_SAFE_SETTINGS = {
    "OMP_NUM_THREADS": "1",  # OpenMP's threads do not survive a fork
    "MKL_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or torch.cuda.is_available() would start the driver
}
_NOT_IN_A_COMMAND = {command.FOLDER: "", shim.FILE_LOG: ""}  # under exec, our own ranks stay ours
_MOST_KEPT = 8


class CannotServe(ValueError):
    """A server's preparations failed, or left it unsafe to fork."""


def start_message(entry: str, argument: object, environment: dict[str, str]) -> Start:
    path = [str(entry) for entry in sys.path]
    return Start(
        {**os.environ, **shim.preloading(), **_NOT_IN_A_COMMAND, **environment},
        str(Path.cwd()),
        path,
        list(sys.argv),
        entry,
        argument,
    )


class Server:
    def __init__(self, parent: "Server | None", entry: str, argument: object) -> None:
        _log.debug("starting a fork server: %s(%s)", entry, argument)
        self._parent = parent
        self._lock = threading.Lock()
        self._lifeline = Lifeline()
        self._process: subprocess.Popen[bytes] | None = None
        self._socket, far_socket = socket.socketpair()
        with tempfile.TemporaryFile() as log:
            try:
                try:
                    self._start(log.fileno(), [far_socket.fileno(), self._lifeline.far_end])
                finally:
                    far_socket.close()
                    os.close(self._lifeline.far_end)
                self._socket.settimeout(timing.SERVER_START)
                channel = Channel(self._socket)
                channel.send(start_message(entry, argument, _FORK_SAFE_SETTINGS))
                if problem := channel.receive().problem:
                    raise CannotServe(f"the fork server cannot start: {problem}")
                self._socket.settimeout(None)
            except BaseException as error:
                self.close(grace=0)
                if not isinstance(error, EOFError | OSError):
                    raise
                log.seek(0)
                output = log.read()[-4000:].decode(errors="replace")
                raise RunError(f"The fork server did not start ({error!r}). Its output:\n{output}") from None

    def _start(self, log: int, descriptors: list[int]) -> None:
        if self._parent is None:
            self._process = subprocess.Popen(
                child.command(descriptors),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                env=os.environ | _FORK_SAFE_SETTINGS | shim.preloading() | _NOT_IN_A_COMMAND,
                start_new_session=True,
            )
            return
        unheard, status = socket.socketpair()
        with unheard, status, Path(os.devnull).open() as nothing:
            self._parent.fork(0, [status.fileno(), nothing.fileno(), log, log, *descriptors])

    def fork(self, tag: int, descriptors: Sequence[int]) -> None:
        """Descriptors: status socket, stdin, stdout, stderr, control socket, lifeline, then any others."""
        with self._lock:
            socket.send_fds(self._socket, [tag.to_bytes(4, "big")], descriptors)

    def is_alive(self) -> bool:
        # A server says nothing after Ready, so its socket is readable only once it has died.
        return self._socket.fileno() >= 0 and not self._has_ended(within=0)

    def _has_ended(self, within: float) -> bool:
        ended = select.poll()
        ended.register(self._socket, select.POLLIN)
        return bool(ended.poll(within * 1000))

    def close(self, grace: float = 1.0) -> None:
        if self._socket.fileno() >= 0:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            self._has_ended(within=grace)  # so that it can remove what its imports left on disk
            self._socket.close()
        self._lifeline.cut()
        if self._process:
            self._process.kill()
            self._process.wait()


class Pool:
    """The servers that descend from one interpreter, and so share its hash seed."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Server] = {}  # the most recently used last
        self._lock = threading.RLock()

    def root(self, start_method: str = "fork") -> Server:
        limits.allow_many_descriptors()
        entry = "forking" if start_method == "fork" else "spawning"
        return self._keep(start_method, None, f"harness.runtime.local.fork_server:{entry}", _TORCH)

    def derived(self, entry: str, argument: Hashable, parent: Server | None = None) -> Server:
        """A fork of the root server that has run `entry`."""
        with self._lock:
            return self._keep((entry, argument), parent or self.root(), entry, argument)

    def for_ranks(self, start_method: str, preload: Sequence[str]) -> Server:
        if start_method == "spawn" or not preload:
            return self.root(start_method)
        return self.derived("harness.runtime.local.fork_server:forking", tuple(dict.fromkeys(preload)))

    def _keep(self, key: Hashable, parent: Server | None, entry: str, argument: object) -> Server:
        with self._lock:
            server = self._kept.pop(key, None)
            if server is None or not server.is_alive():
                if server:
                    server.close(grace=0)
                server = Server(parent, entry, argument)
            self._kept[key] = server
            if len(self._kept) > _MOST_KEPT:
                self._kept.pop(next(iter(self._kept))).close()
            return server

    def close(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()


_pools: dict[Hashable, Pool] = defaultdict(Pool)


def by_rank(world_size: int, start_method: str, choose: Callable[[Pool], Server]) -> list[Server]:
    """Ranks that all hashed alike would hide a loop over a set, so they come from two interpreters."""
    seed = os.environ.get("PYTHONHASHSEED") or "random"
    if seed != "random" or start_method == "spawn" or world_size == 1:
        return [choose(_pools[seed, 0])] * world_size
    second: Future[Server] = Future()
    pools = _pools[seed, 0], _pools[seed, 1]
    threading.Thread(target=_fulfil, args=(second, choose, pools[1]), daemon=True).start()
    servers = choose(pools[0]), second.result()
    # By the parity of its bits, so that a rank differs from a neighbour along every axis.
    return [servers[rank.bit_count() % 2] for rank in range(world_size)]


def _fulfil(future: Future[Server], choose: Callable[[Pool], Server], pool: Pool) -> None:
    try:
        future.set_result(choose(pool))
    except BaseException as error:
        future.set_exception(error)


@atexit.register
def close_all() -> None:
    while _pools:
        _pools.popitem()[1].close()


os.register_at_fork(after_in_child=_pools.clear)  # a fork of the caller starts servers of its own
