"""One run in place, on the processes that torchrun launched.

The body has the main thread. A courier thread carries the rank's messages, and on rank 0 a further
thread is the supervisor.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from harness._util import clock, timing
from harness._util.calls import OWN_THREAD
from harness._util.wording import name_ranks
from harness.hangs.rank.gate import StoreGate
from harness.intercept import chain, groups, tap
from harness.runtime import backends
from harness.runtime.caller import Caller
from harness.runtime.messages import Died, StateRequest
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome
from harness.runtime.rank.agent import Agent
from harness.runtime.supervisor import supervise
from harness.runtime.torchrun import late_threads
from harness.runtime.torchrun.cluster import Cluster
from harness.runtime.torchrun.connections import Connections
from harness.runtime.torchrun.mailbox import RemoteRanks


class Round:
    def __init__(self, cluster: Cluster, options: Options, backend: str, caller: Caller) -> None:
        self._cluster, self._options, self._caller = cluster, options, caller
        self._name = cluster.next_name()
        self._outbox: deque[object] = deque()
        self._outcome: Future[RunOutcome] = Future()
        self._came_back = threading.Event()
        self._connections = Connections()
        gate = StoreGate(dist.PrefixStore(f"{self._name}/gate", cluster.mail.store))
        backends.named(backend).set_up(options, self._outbox.append)
        self.agent = Agent(cluster.rank, options, backend, self._outbox.append, gate)
        self._made_world = False
        self.earlier_threads = set(threading.enumerate())

    def ensure_world(self) -> None:
        """Make a default group for this round, unless the program has one."""
        if not dist.is_initialized() and not self._made_world:
            self._made_world = True
            groups.start_counting()
            self.agent.make_world(
                dist.PrefixStore(f"{self._cluster.prefix}/{self._name}", self._cluster.store)
            )

    def play(self, body: Callable[[], Any]) -> RunOutcome:
        cluster = self._cluster
        tap.add(self._connections)
        helpers = [self._carry, self._supervise] if cluster.rank == 0 else [self._carry]
        threads = [threading.Thread(target=helper, name=OWN_THREAD, daemon=True) for helper in helpers]
        for thread in threads:
            thread.start()
        self.agent.finish(self.agent.run(body, lambda: late_threads.see_out(self.earlier_threads)))
        self._came_back.set()
        for thread in threads:
            thread.join()
        chain.remove(self._connections)
        self.agent.withdraw()
        outcome = self._outcome.result()
        if self.agent.owns_world():
            dist.destroy_process_group()
        elif dist.is_initialized() and not outcome.in_step:
            cluster.must_stop = (
                cluster.must_stop or "the ranks are out of step on the suite's own process group"
            )
        return outcome

    def _supervise(self) -> None:
        cluster = self._cluster
        assert cluster.supervisor_mail
        ranks = RemoteRanks(cluster.supervisor_mail, self._name, cluster.size)
        try:
            ranks.order(supervise(ranks, self._options, self.agent.backend.name, self._caller))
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

    def _exchange_until_outcome(self) -> RunOutcome:
        cluster, mail = self._cluster, self._cluster.courier_mail
        deadline, last_sent = clock.monotonic() + self._options.timeout + timing.PAST_DEADLINE, 0.0
        while (now := clock.monotonic()) < deadline:
            orphaned = os.getppid() != cluster.agent_pid
            if orphaned:
                self._outbox.append(Died(clock.now(), "lost its torchrun agent", []))
            if self._outbox or now - last_sent > timing.HEARTBEAT:
                batch = [self._outbox.popleft() for _ in range(len(self._outbox))]
                mail.write(f"{self._name}/from/{cluster.rank}", batch)
                last_sent = now
            if orphaned and cluster.rank != 0:
                os._exit(1)
            for order in mail.read(f"{self._name}/orders"):
                if isinstance(order, RunOutcome):
                    return order
                if isinstance(order, StateRequest):
                    self.agent.answer(order)
                elif cluster.rank in order:
                    self._connections.break_all()
            clock.sleep(timing.QUICK_POLL)
        cluster.end(
            f"rank 0 gave no verdict by the deadline.\n{self.agent.last_failure}", speaks=cluster.rank == 1
        )

    def _recover(self, outcome: RunOutcome) -> None:
        """Break this rank out of any wait, and learn whether every rank has come back."""
        cluster, mail = self._cluster, self._cluster.courier_mail
        self._connections.break_all()
        if self.agent.owns_world():
            self.agent.backend.abort()
        came_back = self._came_back.wait(timing.COME_BACK)
        mail.pin(f"{self._name}/back/{cluster.rank}", came_back)
        back = mail.collect(
            [f"{self._name}/back/{rank}" for rank in range(cluster.size)], 2 * timing.COME_BACK
        )
        if gone := [rank for rank in range(cluster.size) if not back.get(rank)]:
            cluster.must_stop = f"{name_ranks(gone)} cannot go on"
        if not came_back:
            cluster.end(outcome.report() or "", speaks=cluster.rank == 0)
