"""One job of a command: the link that its supervisor has to its ranks, which the hub feeds."""

import contextlib
import math
import os
import queue
import signal
import threading
import traceback
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from harness._util import clock, frames, timing
from harness._util.errors import InternalError
from harness.hangs.records import RankState
from harness.runtime.caller import Caller
from harness.runtime.local.wire import Channel
from harness.runtime.messages import STACK_SIGNAL, Died, Done, Failed, Join, StateRequest, Unhandled
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome
from harness.runtime.rehearsal import JobResult
from harness.runtime.supervisor import supervise

_STOPPED = "was ended from outside, or killed for lack of memory"


@dataclass
class Member:
    join: Join
    channel: Channel
    done: bool = False
    last_state: RankState | None = None
    left_at: float = math.inf

    def signal(self, number: int) -> None:
        if self.left_at == math.inf:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.join.pid, number)


class Job:
    def __init__(self, name: str, first: Join, options: Options, folder: Path, caller: Caller) -> None:
        self.name, self.world, self.options = name, first.world, options
        self.members: dict[int, Member] = {}
        self.outcome: Future[RunOutcome] = Future()
        self.ended_at = math.inf
        self.has_news = first.world is not None  # a launcher is a job too, but needs no supervisor
        self._folder, self._caller = folder, caller
        self._events: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._may_come: set[int] = set()  # the processes that ran when the last member came

    def has_room_for(self, join: Join) -> bool:
        """A quick rank may leave before a slow one comes. A process born since then is of the next job."""
        is_alive = any(member.left_at == math.inf for member in self.members.values())
        is_its_time = (is_alive or join.pid in self._may_come) and not self.outcome.done()
        is_its_world = join.world is not None and join.world == self.world
        return is_its_world and join.rank not in self.members and is_its_time

    def admit(self, member: Member) -> None:
        """It waits for its seat, so no launcher can have gone on to another job yet."""
        self.members[member.join.rank], self._may_come = member, set(psutil.pids())

    def tell(self, rank: int, message: object) -> None:
        member = self.members.get(rank)
        if member and isinstance(message, Done):
            member.done = True
            self.has_news |= bool(message.peak_memory)
        elif member and member.done and isinstance(message, RankState):
            member.last_state = message
            return
        elif isinstance(message, Failed | Died | Unhandled):  # a script may expect its helpers to fail
            is_on_a_gpu = isinstance(message, Failed) and "CUDA" in message.summary
            self.has_news |= is_on_a_gpu or bool(
                member and member.join.claimed_rank and not getattr(message, "knock_on", 0)
            )
        else:
            self.has_news = True
        self._events.put((rank, message))
        if self.has_news:
            self.start()

    def start(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._supervise, daemon=True)
            self._thread.start()

    def _supervise(self) -> None:
        try:
            self.outcome.set_result(supervise(self, self.options, "emulated", self._caller))
        except Exception:
            broken = InternalError(
                f"The supervisor failed, so this run proves nothing.\n\n{traceback.format_exc()}"
            )
            self.outcome.set_result(RunOutcome(self.options.world_size, "emulated", broken=broken))
        self.ended_at = clock.monotonic()

    def result(self) -> JobResult:
        outcome = self.outcome.result() if self.outcome.done() else RunOutcome(self.options.world_size)
        outcome.hosts = {rank: member.join.host for rank, member in self.members.items()}
        first = self.members[min(self.members)].join
        return JobResult(outcome, first.program, self.name, self.world, first.restarts, first.claimed_rank)

    def lose(self, member: Member) -> None:
        """Its connection has closed."""
        member.left_at, rank = clock.monotonic(), member.join.rank
        if member.done:
            return
        if (dump := self._dump(member)).startswith("Fatal Python error: "):
            how = f"crashed: {dump.splitlines()[0].partition(': ')[2]}"
            self.has_news = True
            self.tell(rank, Died(clock.now(), how, frames.show_dump(dump)))
        else:  # launchers end the other ranks once one has failed
            self.tell(rank, Failed(clock.now(), _STOPPED, f"It {_STOPPED}.", knock_on=True))
            self.tell(rank, Done(None))

    def close(self) -> None:
        """Wait for its outcome, once no more ranks can come."""
        for rank in set(range(self.options.world_size)) - self.members.keys() - self.options.absent:
            self.tell(rank, Failed(clock.now(), "never joined", "It never joined the group.", knock_on=True))
            self.tell(rank, Done(None))
        self.start()
        self.outcome.result()

    def _dump(self, member: Member) -> str:
        file = self._folder / f"stack-{member.join.pid}"
        return file.read_text(errors="replace") if file.exists() else ""

    def poll(self, seconds: float) -> list[tuple[int, Any]]:
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds))
            events += [self._events.get_nowait() for _ in range(self._events.qsize())]
        return events

    def ask(self, request: StateRequest) -> None:
        members = dict(self.members)
        all_done = len(members) == self.options.world_size and all(each.done for each in members.values())
        for rank, member in members.items():
            if not member.done and self.world:
                member.channel.send_if_room(request)
            # Until then its launcher may be about to end the others, for a status that we cannot see.
            elif member.last_state and (
                all_done or clock.monotonic() > member.left_at + timing.LAUNCHER_REACTS
            ):
                self._events.put((rank, member.last_state))

    def release(self, ranks: Iterable[int]) -> None:
        """They exit by themselves."""

    def stacks(self, ranks: Iterable[int]) -> dict[int, list[str]]:
        members = {rank: self.members[rank] for rank in ranks if rank in self.members}
        for member in members.values():
            member.signal(STACK_SIGNAL)
        clock.sleep(timing.STACK_DUMP if members else 0)
        return {rank: frames.show_dump(self._dump(member)) for rank, member in members.items()}

    def lost(self) -> list[int]:
        return []

    def kill(self) -> None:
        for member in list(self.members.values()):
            if not member.done:
                member.signal(signal.SIGKILL)
