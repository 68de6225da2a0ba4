"""Runs a command, seats its processes in jobs as they dial in, and gathers what comes of each."""

import contextlib
import errno
import math
import os
import selectors
import shutil
import socket
from collections.abc import Sequence
from pathlib import Path

from harness._util import clock, timing
from harness._util.errors import RunTimeout
from harness._util.wording import rank_table
from harness.files import shim
from harness.runtime import backends, limits, nodes
from harness.runtime.caller import Caller
from harness.runtime.command import FOLDER, products
from harness.runtime.command.job import Job, Member
from harness.runtime.command.keeper import Keeper
from harness.runtime.file_watch import FileWatch
from harness.runtime.local.wire import Channel
from harness.runtime.messages import Join, Seat
from harness.runtime.options import Options
from harness.runtime.rehearsal import Rehearsal

_INJECT = Path(__file__).with_name("inject")


def rehearse(command: Sequence[str], options: Options, caller: Caller) -> Rehearsal:
    """`options.world_size` is the number of GPUs on all the nodes."""
    if not shutil.which(command[0]):
        raise FileNotFoundError(errno.ENOENT, "there is no such command", command[0])
    limits.refuse_too_many(options.world_size, "fork")
    limits.allow_many_descriptors()
    backends.named("emulated").refuse(1, share_gpu=False)
    products.claim(options)
    with nodes.scratch_folder() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen(socket.SOMAXCONN)
        machines = nodes.Nodes(options, options.world_size // options.nodes, folder, caller.tracing)
        files, port = FileWatch(machines, options), _free_port()
        environments = [_environment(machines, node, options, port) for node in range(options.nodes)]
        with contextlib.closing(Keeper(command, environments, folder, caller.output)) as keeper:
            hub = _Hub(listener, keeper, files, folder, options, caller)
            with keeper.passing_signals_on():
                hub.follow()
            return hub.finish()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _environment(machines: nodes.Nodes, node: int, options: Options, port: int) -> dict[str, str]:
    environment = {**os.environ, **machines.environment(node), **shim.preloading()}
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # it names this machine's own
    environment |= {
        FOLDER: str(machines.folder),
        shim.PYTHONPATH: str(_INJECT),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_INJECT), os.environ.get("PYTHONPATH")])),
    }
    if options.nodes > 1:
        shared = {"NNODES": options.nodes, "NODE_RANK": node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        shared |= {f"PET_{name}": value for name, value in shared.items()}  # torchrun's defaults
        shared |= {"GROUP_RANK": node, "NUM_NODES": options.nodes, "WORLD_SIZE": options.world_size}
        shared |= {"HOSTNAME": nodes.host_name(node)}
        environment |= {name: str(value) for name, value in shared.items()}
    return environment


class _Hub:
    def __init__(
        self,
        listener: socket.socket,
        keeper: Keeper,
        files: FileWatch,
        folder: Path,
        options: Options,
        caller: Caller,
    ) -> None:
        self._listener, self._keeper, self._files = listener, keeper, files
        self._folder, self._options, self._caller = folder, options, caller
        self._selector = selectors.DefaultSelector()
        for connection in listener, keeper.channel.socket:
            self._selector.register(connection, selectors.EVENT_READ)
        self._jobs: dict[str, Job] = {}
        self._running: list[Job] = []
        self._seats: dict[Channel, tuple[Job, Member]] = {}
        self._timeout: RunTimeout | None = None

    def follow(self) -> None:
        deadline, give_up = clock.monotonic() + self._options.deadline, math.inf
        statuses = self._keeper.statuses
        while len(statuses) < self._options.nodes and (now := clock.monotonic()) < give_up:
            self._listen(timing.POLL)
            if any(statuses.values()):  # as a scheduler ends the other nodes
                give_up = min(give_up, now + timing.LAUNCHER_REACTS)
            if now > deadline:
                self._timeout = self._timed_out()
                return
            for job in [job for job in self._running if job.ended_at < math.inf]:
                if self._see_off(job, now):
                    return

    def _see_off(self, job: Job, now: float) -> bool:
        """A verdict ends a job. A rank's own failure is first left to its launcher. True ends the command."""
        outcome = job.outcome.result()
        has_verdict = outcome.verdict_leads() and not outcome.in_step
        if has_verdict or outcome.stopped or now > job.ended_at + timing.LAUNCHER_CLEANS_UP:
            job.kill()
            self._running.remove(job)
        if has_verdict:
            headline = str(outcome.error()).partition("\n")[0]
            self._caller.announce(f"mesh-harness: {headline} That job is ended, and its report follows.")
        return outcome.stopped

    def _listen(self, seconds: float) -> bool:
        heard: list[tuple[Channel, object]] = []
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if key.fileobj is self._listener:
                channel = Channel(self._listener.accept()[0])
                self._selector.register(channel.socket, selectors.EVENT_READ, channel)
            elif key.data is None:
                self._keeper.hear()
            else:
                try:
                    heard += [(key.data, message) for batch in key.data.drain() for message in batch]
                except EOFError:
                    self._selector.unregister(key.fileobj)
                    heard.append((key.data, None))
        for rank, finding in self._files.poll():  # first, or a job might be over before it hears
            self._jobs[rank.job].tell(rank.number, finding)
        for channel, message in heard:
            self._route(channel, message)
        for channel, (job, member) in list(self._seats.items()):
            # It holds the connections that the rank has handed over.
            if member.left_at < math.inf and (job.ended_at < math.inf or not job.world):
                del self._seats[channel]
                channel.close()
        return bool(ready)

    def _route(self, channel: Channel, message: object) -> None:
        if isinstance(message, Join):
            job = next((job for job in self._running if job.has_room_for(message)), None) or self._open(
                message
            )
            job.admit(member := Member(message, channel))
            self._seats[channel] = job, member
            channel.send_if_room(Seat(job.name, job.options))
        elif seat := self._seats.get(channel):
            job, member = seat
            job.tell(member.join.rank, message) if message is not None else job.lose(member)

    def _open(self, first: Join) -> Job:
        name = str(len(self._jobs))
        options = products.for_job(self._options, self._folder, name, first.size)
        job = self._jobs[name] = Job(name, first, options, self._folder, self._caller)
        self._running.append(job)
        return job

    def _timed_out(self) -> RunTimeout:
        living = [
            job for job in self._running if any(each.left_at == math.inf for each in job.members.values())
        ]
        parts = [f"RunTimeout: the command did not finish within {self._options.timeout:g} s."]
        for job in [job for job in living if job.world] or living:
            stacks = job.stacks(list(job.members))
            parts += [f"{job.result().title}:\n{rank_table(stacks)}"]
        return RunTimeout("\n\n".join(parts))

    def finish(self) -> Rehearsal:
        while self._listen(0):
            pass
        self._selector.unregister(self._keeper.channel.socket)
        self._keeper.close()
        while self._listen(0):
            pass
        results = []
        for job in self._jobs.values():
            if job.has_news:
                job.close()
                results.append(job.result())
        self._selector.close()
        for channel in self._seats:
            channel.close()
        products.deliver(self._options, self._folder, results)
        status = next(filter(None, self._keeper.statuses.values()), 0)
        status, interrupted = status if status >= 0 else 128 - status, bool(self._keeper.signals)
        return Rehearsal(self._options, results, self._timeout, status, self._unseen(), interrupted)

    def _unseen(self) -> list[str]:
        refusals = {int(file.name[8:]): file.read_text("utf-8") for file in self._folder.glob("refused-*")}
        joined = {member.join.pid for job in self._jobs.values() for member in job.members.values()}
        lines = sorted(set(refusals.values()))
        if self._files.importers - joined - refusals.keys():
            lines.append("A Python process imported torch without us: -I, -E and -S keep us out.")
        return lines
