"""Runs a body in place, on the processes that torchrun launched, and agrees on its outcome.

Each run is a round. The body has the main thread. A courier thread carries the rank's messages,
and on rank 0 a further thread is the referee.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

import torch.distributed as dist

from harness import clock
from harness.launch.agent import Agent
from harness.launch.blame import Outcome
from harness.launch.connections import Connections
from harness.launch.messages import Died, Probe
from harness.launch.options import Options
from harness.launch.post import HEARTBEAT, Post, PostedFleet
from harness.launch.referee import supervise
from harness.watch import groups, tap
from harness.watch.gate import StoreGate
from harness.watch.threads import OWN_THREAD
from harness.wording import name_ranks

_LOST_AFTER = 3.0  # without a heartbeat, once something has gone wrong
_COME_BACK_WITHIN = 3.0  # after the outcome is known and the connections are broken
_PAST_DEADLINE = 12.0  # by then rank 0 must have given the outcome
_REPORT_WITHIN = 20.0


class Cluster:
    """This process's part in the job."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.store, self.rank, self.size = next(dist.rendezvous("env://"))
        os.environ.setdefault("NODE_RANK", os.environ.get("GROUP_RANK", "0"))
        self.prefix = f"mesh-harness/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.post, self.courier_post = Post(self.prefix), Post(self.prefix)
        self.referee_post = Post(self.prefix) if self.rank == 0 else None
        self.say, self.agent_pid = say, os.getppid()
        self.backend = "gloo"
        self.doing = "collecting"
        self.must_stop: str | None = None  # why no further round is possible
        self._steps = 0

    def next_name(self) -> str:
        self._steps += 1
        return str(self._steps)

    def gather(self, value: object, seconds: float) -> list[Any]:
        """Every rank's value. If some rank does not come, the job ends."""
        name = self.next_name()
        try:
            self.post.pin(f"{name}/{self.rank}", value)
            values = self.post.collect([f"{name}/{rank}" for rank in range(self.size)], seconds)
        except RuntimeError as error:
            self.lose_store(error)
        if absent := [rank for rank in range(self.size) if rank not in values]:
            self.end(
                f"{name_ranks(absent)} did not come within {seconds:g} s.", speaks=self.rank == min(values)
            )
        return list(values.values())

    def lose_store(self, error: Exception, known: str = "") -> NoReturn:
        cause = str(error).partition("\n")[0]
        text = f"rank {self.rank} lost the job's store, so the first node is gone: {cause}\n{known}"
        self.end(text, speaks=os.environ.get("LOCAL_RANK") == "0")

    def end(self, text: str, speaks: bool) -> NoReturn:
        """Fail the job from any thread."""
        if speaks:
            self.say(f"\nFAILED {self.doing}: the job ends here.\n\n{text}")
        self.leave(speaks, _COME_BACK_WITHIN if not self.must_stop else _REPORT_WITHIN)
        os._exit(1)

    def leave(self, has_reported: bool, seconds: float = _REPORT_WITHIN) -> None:
        """torchrun kills a node's other ranks when one fails, so none may go before the report is out."""
        try:
            if has_reported:
                self.courier_post.pin("reported", True)
                clock.sleep(0.2)  # the store may end with this process
            else:
                self.courier_post.collect(["reported"], seconds)
        except RuntimeError:
            clock.sleep(0 if has_reported else 0.5)


class Round:
    def __init__(self, cluster: Cluster, options: Options) -> None:
        self._cluster = cluster
        self._options = options
        self._name = cluster.next_name()
        self._outbox: deque[object] = deque()
        self._outcome: Future[Outcome] = Future()
        self._came_back = threading.Event()
        self._connections = Connections()
        gate = StoreGate(dist.PrefixStore(f"{self._name}/gate", cluster.post.store))
        self.agent = Agent(cluster.rank, options, cluster.backend, self._outbox.append, gate)
        self._made_world = False

    def ensure_world(self) -> None:
        """Make a default group for this round, unless the program has one."""
        if not dist.is_initialized() and not self._made_world:
            self._made_world = True
            groups.start_counting()
            self.agent.make_world(
                dist.PrefixStore(f"{self._cluster.prefix}/{self._name}", self._cluster.store)
            )

    def play(self, body: Callable[[], Any]) -> Outcome:
        cluster = self._cluster
        tap.install()
        tap.listeners.append(self._connections)
        helpers = [self._carry, self._referee] if cluster.rank == 0 else [self._carry]
        threads = [threading.Thread(target=helper, name=OWN_THREAD, daemon=True) for helper in helpers]
        for thread in threads:
            thread.start()
        self.agent.finish(self.agent.run(body))
        self._came_back.set()
        for thread in threads:
            thread.join()
        tap.listeners[:], tap.keeper = [], None
        outcome = self._outcome.result()
        if self.agent.owns_world():
            dist.destroy_process_group()
        elif dist.is_initialized() and not outcome.in_step:
            cluster.must_stop = (
                cluster.must_stop or "the ranks are out of step on the suite's own process group"
            )
        return outcome

    def _referee(self) -> None:
        cluster = self._cluster
        assert cluster.referee_post
        fleet = PostedFleet(cluster.referee_post, self._name, cluster.size)
        try:
            outcome = supervise(fleet, self._options, cluster.backend, cluster.say)
            for rank in [] if outcome.in_step else fleet.silent(_LOST_AFTER):
                if rank not in outcome.own_failures():
                    outcome.failures[rank] = Died(clock.now(), "went silent: its process or node is lost", [])
            fleet.order(outcome)
        except Exception as error:
            cluster.end(f"rank 0 could not follow the run: {error!r}", speaks=True)

    def _carry(self) -> None:
        cluster = self._cluster
        try:
            outcome = self._exchange_until_outcome()
            self._outcome.set_result(outcome)
            if not outcome.in_step:
                self._recover(outcome)
        except RuntimeError as error:
            cluster.lose_store(error, self.agent.last_failure)

    def _exchange_until_outcome(self) -> Outcome:
        cluster, post = self._cluster, self._cluster.courier_post
        deadline, last_sent = clock.monotonic() + self._options.timeout + _PAST_DEADLINE, 0.0
        while (now := clock.monotonic()) < deadline:
            orphaned = os.getppid() != cluster.agent_pid
            if orphaned:
                self._outbox.append(Died(clock.now(), "lost its torchrun agent", []))
            if self._outbox or now - last_sent > HEARTBEAT:
                batch = [self._outbox.popleft() for _ in range(len(self._outbox))]
                post.write(f"{self._name}/from/{cluster.rank}", batch)
                last_sent = now
            if orphaned and cluster.rank != 0:
                os._exit(1)
            for order in post.read(f"{self._name}/orders"):
                if isinstance(order, Outcome):
                    return order
                if isinstance(order, Probe):
                    self.agent.answer(order)
                elif cluster.rank in order:
                    self._connections.break_all(abort_nccl=False)
            clock.sleep(0.005)
        cluster.end(
            f"rank 0 gave no verdict by the deadline.\n{self.agent.last_failure}", speaks=cluster.rank == 1
        )

    def _recover(self, outcome: Outcome) -> None:
        """Break this rank out of any wait, and learn whether every rank has come back."""
        cluster, post = self._cluster, self._cluster.courier_post
        self._connections.break_all(abort_nccl=cluster.backend == "nccl" and self.agent.owns_world())
        came_back = self._came_back.wait(_COME_BACK_WITHIN)
        post.pin(f"{self._name}/back/{cluster.rank}", came_back)
        back = post.collect(
            [f"{self._name}/back/{rank}" for rank in range(cluster.size)], 2 * _COME_BACK_WITHIN
        )
        if gone := [rank for rank in range(cluster.size) if not back.get(rank)]:
            cluster.must_stop = f"{name_ranks(gone)} cannot go on"
        if not came_back:
            cluster.end(outcome.report() or "", speaks=cluster.rank == 0)
