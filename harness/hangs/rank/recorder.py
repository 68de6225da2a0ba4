"""The interceptor that numbers this rank's calls, sends their records, and knows who waits in which."""

import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from harness._torch import c10d
from harness._util import clock
from harness.hangs.rank import device_waits, patterns
from harness.hangs.rank.gate import Gate
from harness.hangs.rank.open_calls import OpenCall, OpenCalls
from harness.hangs.records import Occurrence, Span
from harness.intercept import chain, tap
from harness.intercept.chain import FAILED, After, Creation, Use
from harness.intercept.groups import Group


class Wait(NamedTuple):
    """What a thread is waiting in. With neither a call nor keys, it is a future."""

    task: int  # the thread's native id
    timeout: float | None
    entry: OpenCall | None = None
    to_its_end: bool = False  # of a queued call, rather than for its members to come
    keys: tuple[str, ...] = ()  # in the job's store


class Recorder(chain.Interceptor):
    order = chain.Order.RECORD

    def __init__(
        self, world: tuple[int, int], send: Callable[[Occurrence | Span], None], gate: Gate, spans: bool
    ) -> None:
        self._world, self._send, self._gate, self._spans = world, send, gate, spans
        self._lock = threading.RLock()
        self.calls = 0
        self.open = OpenCalls()
        self.waiting: dict[int, Wait] = {}  # by thread
        self._positions: dict[str, int] = {}
        # Two threads that race on a lane must reach the backend in the order in which they were recorded.
        self._turns: dict[str, threading.RLock] = defaultdict(threading.RLock)
        self._connected: set[str] = set()
        self._batches: dict[Group, list[OpenCall]] = {}
        # By group and tag: open receives from any rank, and where one overlaps another receive.
        self._from_any: Counter[tuple[str, int]] = Counter()
        self._tangled: set[tuple[str, int]] = set()
        # Keeps their connections open after destroy_process_group, so that a peer still waiting
        # is reported as waiting for this rank, and is not blamed for a broken connection.
        self._recent_groups: deque[Any] = deque(maxlen=32)

    def call(self, use: Use, arguments: dict[str, Any]) -> After:
        if use.group.world != self._world:  # the program made a world of its own, with other ranks
            return None
        tangled = False
        if use.signature.op == "recv":
            use = self._note_receive(use)
            tangled = (use.group.key, use.tag) in self._tangled
        pattern = patterns.of_call(use, use.group.label, tangled)
        turn = self._turns[pattern[0].lane]
        turn.acquire()
        try:
            entry = self._record(pattern, use, use.timeout)
            leave = self._queue(entry, use) if use.transport.queues else self._start(entry)
        except BaseException:
            turn.release()
            raise

        def leave_in_turn(result: object) -> None:
            turn.release()
            leave(result)

        return leave_in_turn

    def _start(self, entry: OpenCall) -> Callable[[Any], None]:
        self.open.add(entry)
        return self._inside(entry, "", lambda result: self.open.started(entry, tap.work_in(result)))

    def _queue(self, entry: OpenCall, use: Use) -> Callable[[Any], None]:
        """It blocks only while NCCL connects."""
        device_waits.install()
        blocks_in, batch = entry, self._batches.get(use.group)
        if (members := use.connects) and (first := patterns.of_first_use(use, members))[
            0
        ].lane not in self._connected:
            self._connected.add(first[0].lane)
            self.open.add(blocks_in := self._record(first, use, None))

        def queued(result: object) -> None:
            self.open.close(blocks_in)
            batch.append(entry) if batch is not None else self.open.queued([entry], tap.work_in(result))

        return self._inside(blocks_in, "", queued)

    def coalesce(self, group: Group, starts: bool) -> After:
        if starts:
            self._batches[group] = []
            return None
        entries = self._batches.pop(group, [])
        return lambda work: None if work is FAILED else self.open.queued(entries, work)

    def wait(self, work: dist.Work, timeout: float | None) -> After:
        if not (entries := self.open.of(work)):
            return None
        entry, queued = entries[0], entries[0].pattern.queued
        if queued and not timeout and os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1":
            self.open.waited(entries, work, on_host=False)  # before a barrier's wait blocks on its stream
            return None

        def waited(_: object) -> None:
            self.open.waited(entries, work, on_host=True)
            if entry.pattern.op == "recv" and entry.use and entry.use.peer is None:
                from_any, entry.use = entry.use, None
                self._settle(entry, from_any._replace(peer=from_any.group.members[c10d.source_rank(work)]))

        return self._inside(entry, "wait for ", waited, timeout, to_its_end=queued)

    def wait_for_future(self) -> After:
        self.open.waited_for_a_future(failed=False)
        leave = self._waits(Wait(threading.get_native_id(), None))

        def waited(result: object) -> None:
            leave(result)
            self.open.waited_for_a_future(failed=result is FAILED)

        return waited

    def wait_for_keys(self, keys: tuple[str, ...], timeout: float | None) -> After:
        inside_another = threading.get_ident() in self.waiting
        return None if inside_another else self._waits(Wait(threading.get_native_id(), timeout, keys=keys))

    def create(self, creation: Creation) -> After:
        if creation.world != self._world or len(creation.members) == 1:
            return None
        self.open.add(entry := self._record(patterns.of_creation(creation), None, creation.timeout))

        def made(group: object) -> None:
            self.open.close(entry)
            self._recent_groups.append(group)

        return self._inside(entry, "", made)

    def connect(self, use: Use, members: tuple[int, ...]) -> After:
        if use.group.world != self._world:
            return None
        self.open.add(entry := self._record(patterns.of_first_use(use, members), use, None))
        return self._inside(entry, "first use by ", lambda _: self.open.close(entry))

    def _note_receive(self, use: Use) -> Use:
        inbox, others = (use.group.key, use.tag), set(use.group.members) - {self._world[0]}
        if use.peer is None and len(others) == 1:
            return use._replace(peer=others.pop())
        if self._from_any[inbox]:
            self._tangled.add(inbox)
        self._from_any[inbox] += use.peer is None
        return use

    def _settle(self, from_any: OpenCall, use: Use) -> None:
        """Record the receive that one from any rank has turned out to be."""
        inbox = use.group.key, use.tag
        known, claims = patterns.of_call(use, from_any.pattern.group, inbox in self._tangled)
        self._record((known._replace(settles=(from_any.pattern.lane, from_any.position)), claims), None, None)
        self._from_any[inbox] -= 1
        if not self._from_any[inbox]:
            self._tangled.discard(inbox)

    def _record(self, pattern: patterns.Pattern, use: Use | None, timeout: float | None) -> OpenCall:
        call, claims = pattern
        with self._lock:
            number = self.calls = self.calls + 1
            position = self._positions[call.lane] = self._positions.get(call.lane, 0) + 1
            self._send((call, number, position, clock.now()))
        if claims:
            self._gate.pass_through(call, position, claims)
        return OpenCall(call, number, position, use, timeout)

    def _waits(self, wait: Wait) -> Callable[[Any], None]:
        self.waiting[thread := threading.get_ident()] = wait
        return lambda _: self.waiting.pop(thread, None) and None

    def _inside(
        self,
        entry: OpenCall,
        verb: str,
        then: Callable[[Any], None],
        timeout: float | None = None,
        to_its_end: bool = False,
    ) -> Callable[[Any], None]:
        thread, call = threading.get_ident(), entry.pattern
        self.waiting[thread] = Wait(threading.get_native_id(), timeout, entry, to_its_end)
        if self._spans:
            self._send(Span(thread, clock.now(), verb + call.op, call.group, call.site))

        def leave(result: object) -> None:
            self.waiting.pop(thread, None)
            if self._spans:
                self._send(Span(thread, clock.now(), None))
            # After an error the program has been told, and may choose to go on without the call.
            self.open.close(entry) if result is FAILED else then(result)

        return leave
