"""One run's local processes: starts them, hears them, and leaves none behind."""

import contextlib
import os
import selectors
import signal
import socket
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness._util import clock, timing
from harness._util.errors import RankDied
from harness._util.frames import show_dump
from harness.runtime.file_watch import FileWatch
from harness.runtime.local import lifeline
from harness.runtime.local.output import Labeller
from harness.runtime.local.server_pool import Server, start_message
from harness.runtime.local.wire import Channel
from harness.runtime.messages import STACK_SIGNAL, Died, Exited, Forked, Job, StateRequest

Events = list[tuple[int, Any]]


class ServerDied(RankDied):
    before_any_fork = False


@dataclass
class _Rank:
    channel: Channel
    lifeline: lifeline.Lifeline
    crash_log: int
    outputs: dict[int, Labeller] = field(default_factory=dict)
    pid: int | None = None
    exited: bool = False
    released: bool = False


class LocalRanks:
    def __init__(self, files: FileWatch) -> None:
        self._files = files
        self._ranks: dict[int, _Rank] = {}
        self._selector = selectors.DefaultSelector()
        self._owned = contextlib.ExitStack()
        self._server_died = False

    def start(self, servers: dict[int, Server], job: Job, environments: Sequence[dict[str, str]]) -> None:
        size = job.options.world_size
        near, status = socket.socketpair()
        self._status = Channel(self._owned.enter_context(near))
        self._selector.register(near, selectors.EVENT_READ)
        with (
            status,
            socket.create_server(("127.0.0.1", 0), backlog=4096) as listener,
            tempfile.TemporaryFile() as table,
        ):
            port = listener.getsockname()[1]
            for rank in servers:
                self._fork(servers[rank], rank, job, status.fileno(), [listener.fileno(), table.fileno()])
                environment = _torchruns_variables(rank, size, job.options.nodes, port) | environments[rank]
                self._tell(
                    self._ranks[rank], start_message("harness.runtime.local.rank_main:main", job, environment)
                )

    def _fork(self, server: Server, rank: int, job: Job, status: int, shared: list[int]) -> None:
        with contextlib.ExitStack() as far_ends:
            near, far = socket.socketpair()
            crash_log, far_crash_log = self._pipe(far_ends)
            process = _Rank(Channel(self._owned.enter_context(near)), lifeline.Lifeline(), crash_log)
            self._ranks[rank] = process
            far_ends.enter_context(far)
            far_ends.callback(os.close, process.lifeline.far_end)
            self._selector.register(near, selectors.EVENT_READ, rank)
            standard = [0, 1, 2]
            if rank != job.options.debug_rank:
                standard = [far_ends.enter_context(Path(os.devnull).open()).fileno()]
                for stream in "stdout", "stderr":
                    reading, writing = self._pipe(far_ends)
                    process.outputs[reading] = Labeller(rank, stream)
                    self._selector.register(reading, selectors.EVENT_READ, process.outputs[reading])
                    standard.append(writing)
            with contextlib.suppress(ConnectionError):  # `poll` will find that the server has died
                server.fork(
                    rank, [status, *standard, far.fileno(), process.lifeline.far_end, far_crash_log, *shared]
                )

    def _pipe(self, far_ends: contextlib.ExitStack) -> tuple[int, int]:
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._owned.callback(os.close, reading)
        far_ends.callback(os.close, writing)
        return reading, writing

    def _tell(self, process: _Rank, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # its death is reported by the server
            process.channel.send(message)

    def poll(self, seconds: float) -> Events:
        events: Events = []
        for key, _ in self._selector.select(seconds):
            if isinstance(key.data, Labeller):
                if not self._pass_on(key.fd, key.data):
                    self._selector.unregister(key.fd)
            elif key.data is None:
                events += self._hear_server()
            else:
                events += self._hear(key.data)
        if self._server_died:
            error = ServerDied("The fork server died during the run, so its ranks were stopped.")
            error.before_any_fork = all(process.pid is None for process in self._ranks.values())
            raise error
        return [(rank.number, finding) for rank, finding in self._files.poll()] + events

    def _pass_on(self, descriptor: int, labeller: Labeller) -> bool:
        data = _available(descriptor)
        labeller.write(data)
        return bool(data)

    def _hear(self, rank: int) -> Events:
        channel = self._ranks[rank].channel
        try:
            return [(rank, message) for batch in channel.drain() for message in batch]
        except EOFError:
            with contextlib.suppress(KeyError):
                self._selector.unregister(channel.socket)
            return []

    def _hear_server(self) -> Events:
        try:
            messages = self._status.drain()
        except EOFError:
            self._selector.unregister(self._status.socket)
            self._server_died = not all(process.exited for process in self._ranks.values())
            return []
        events: Events = []
        for message in messages:
            process = self._ranks[message.tag]
            if isinstance(message, Forked):
                process.pid = message.pid
            elif isinstance(message, Exited):
                process.exited = True
                if not process.released:
                    while last_words := self._hear(message.tag):
                        events += last_words
                    events.append((message.tag, Died(clock.now(), _how(message.code), _stack(process))))
        return events

    def ask(self, request: StateRequest) -> None:
        for process in self._ranks.values():
            if not process.exited:
                process.channel.send_if_room(request)

    def release(self, ranks: Iterable[int]) -> None:
        """End these ranks, which breaks their peers out of any wait for them."""
        for process in (self._ranks[rank] for rank in ranks if rank in self._ranks):
            process.released = True
            process.lifeline.cut()
            if process.pid and not process.exited:
                lifeline.kill_group(process.pid)

    def stacks(self, ranks: Iterable[int]) -> dict[int, list[str]]:
        """By signal, which works even on a rank that holds the GIL and so cannot answer."""
        found = {rank: self._ranks[rank] for rank in ranks if rank in self._ranks}
        pids = {rank: process.pid for rank, process in found.items() if process.pid and not process.exited}
        for pid in pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, STACK_SIGNAL)
        clock.sleep(timing.STACK_DUMP if pids else 0)
        return {rank: _stack(self._ranks[rank]) for rank in pids}

    def lost(self) -> list[int]:
        return []  # the fork server reports every death

    def close(self) -> None:
        with self._owned, self._selector:
            self.release(self._ranks)
            deadline = clock.monotonic() + timing.EXIT
            with contextlib.suppress(ServerDied):
                while (
                    not all(process.exited for process in self._ranks.values())
                    and clock.monotonic() < deadline
                ):
                    self.poll(timing.POLL)
            for process in self._ranks.values():
                for descriptor, labeller in process.outputs.items():
                    self._pass_on(descriptor, labeller)
                    labeller.flush()


def _torchruns_variables(rank: int, world_size: int, nodes: int, port: int) -> dict[str, str]:
    """With Composer's NODE_RANK."""
    node, local_rank = divmod(rank, world_size // nodes)
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        **dict.fromkeys(("GROUP_RANK", "NODE_RANK"), str(node)),
        **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(world_size // nodes),
        "GROUP_WORLD_SIZE": str(nodes),
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": f"mesh-harness-{port}",
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # env:// then joins the store that is already there
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }


def _available(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return b""


def _how(code: int) -> str:
    if code >= 0:
        return f"exited with status {code} before it finished"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = "; the kernel does this when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed by {name} ({signal.strsignal(-code)}){hint}"


def _stack(process: _Rank) -> list[str]:
    return show_dump(_available(process.crash_log).decode(errors="replace"))
