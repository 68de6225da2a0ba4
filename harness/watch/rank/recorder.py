"""The interceptor that numbers this rank's calls, sends their records, and knows who waits in which."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from harness import clock
from harness.intercept import chain, tap
from harness.intercept.chain import FAILED, After, Creation, Use
from harness.watch.rank import patterns
from harness.watch.rank.gate import Gate
from harness.watch.rank.open_calls import OpenCall, OpenCalls
from harness.watch.records import Occurrence, Span


class Recorder(chain.Interceptor):
    order = chain.Order.RECORD

    def __init__(
        self, world: tuple[int, int], send: Callable[[Occurrence | Span], None], gate: Gate, spans: bool
    ) -> None:
        self._world, self._send, self._gate, self._spans = world, send, gate, spans
        self._lock = threading.RLock()
        self.calls = 0
        self.open = OpenCalls()
        self.waiting: dict[int, tuple[OpenCall, float | None]] = {}  # by thread: for what, and for how long
        self._positions: dict[str, int] = {}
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
        entry = self._record(patterns.of_call(use, use.group.label, tangled), use, use.timeout)
        return self._inside(entry, "", None, lambda result: self.open.started(entry, tap.work_in(result)))

    def wait(self, work: dist.Work, timeout: float | None) -> After:
        if (entry := self.open.of(work)) is None:
            return None

        def waited(_: object) -> None:
            self.open.waited(entry, work)
            if entry.pattern.op == "recv" and entry.use and entry.use.peer is None:
                self._settle(entry, entry.use._replace(peer=entry.use.group.members[work._source_rank()]))

        return self._inside(entry, "wait for ", timeout, waited)

    def create(self, creation: Creation) -> After:
        if creation.world != self._world or len(creation.members) == 1:
            return None
        entry = self._record(patterns.of_creation(creation), None, creation.timeout)

        def made(group: object) -> None:
            self.open.close(entry)
            self._recent_groups.append(group)

        return self._inside(entry, "", None, made)

    def connect(self, use: Use, members: tuple[int, ...]) -> After:
        if use.group.world != self._world:
            return None
        entry = self._record(patterns.of_first_use(use, members), use, None)
        return self._inside(entry, "first use by ", None, lambda _: self.open.close(entry))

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
        known = known._replace(settles=(from_any.pattern.lane, from_any.position))
        self.open.close(self._record((known, claims), None, None))
        self._from_any[inbox] -= 1
        if not self._from_any[inbox]:
            self._tangled.discard(inbox)

    def _record(self, pattern: patterns.Pattern, use: Use | None, timeout: float | None) -> OpenCall:
        call, claims = pattern
        with self._lock:
            number = self.calls = self.calls + 1
            position = self._positions[call.lane] = self._positions.get(call.lane, 0) + 1
            self._send((call, number, position, clock.now()))
            self.open.add(entry := OpenCall(call, number, position, use, timeout))
        if claims:
            self._gate.pass_through(call, position, claims)
        return entry

    def _inside(
        self, entry: OpenCall, verb: str, timeout: float | None, then: Callable[[Any], None]
    ) -> After:
        thread = threading.get_ident()
        self.waiting[thread] = entry, timeout
        if self._spans:
            self._send(
                Span(thread, clock.now(), verb + entry.pattern.op, entry.pattern.group, entry.pattern.site)
            )

        def leave(result: object) -> None:
            self.waiting.pop(thread, None)
            if self._spans:
                self._send(Span(thread, clock.now(), None))
            # After an error the program has been told, and may choose to go on without the call.
            self.open.close(entry) if result is FAILED else then(result)

        return leave
