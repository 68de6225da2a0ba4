"""Turns what the tap sees on this rank into records, and keeps track of what has not finished."""

import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from harness import clock
from harness.watch import tap
from harness.watch.gate import Claim, Gate, claims_of
from harness.watch.records import MAKE_GROUP, POINT_TO_POINT, SHORT_TIMEOUT, Call, Occurrence, Span

_MOST_UNPOLLED = 4096
# gloo's Work for these says "completed" only after a wait, which may happen unseen in C++.
_UNPOLLABLE = (*POINT_TO_POINT, "reduce_scatter")


@dataclass(slots=True)
class _Open:
    pattern: Call
    number: int
    position: int
    use: tap.Use | None
    timeout: float | None
    work: dist.Work | None = None  # held only if it can say when it has finished
    event: Any = None  # in its place, for a blocking call on a device
    holds_stream: bool = False  # later device work is queued behind it

    def has_finished(self) -> bool:
        return bool(self.work.is_completed() if self.work else self.event and self.event.query())

    def expires_soon(self) -> bool:
        timeout = self.timeout or (self.use and self.use.group.timeout(self.use.on_device))
        return bool(timeout and timeout < SHORT_TIMEOUT)


class Recorder:
    def __init__(
        self,
        rank: int,
        world_size: int,
        send: Callable[[Occurrence | Span], None],
        gate: Gate | None,
        spans: bool,
    ) -> None:
        self._world, self._send, self._gate, self._spans = (rank, world_size), send, gate, spans
        self._lock = threading.RLock()
        self.calls = 0
        self.waiting: dict[int, tuple[_Open, float | None]] = {}  # by thread: for what, and for how long
        self._positions: dict[str, int] = {}
        self._open: dict[int, _Open] = {}
        self._next_sweep = 0
        self._polled: dict[dist.Work, _Open] = {}
        self._unpolled: weakref.WeakKeyDictionary[dist.Work, _Open] = weakref.WeakKeyDictionary()
        self._latest = threading.local()
        # By group and tag: open receives from any rank, and where one overlaps another receive.
        self._from_any: Counter[tuple[str, int]] = Counter()
        self._tangled: set[tuple[str, int]] = set()
        # Keeps their connections open after destroy_process_group, so that a peer still waiting
        # is reported as waiting for this rank, and is not blamed for a broken connection.
        self._recent_groups: deque[Any] = deque(maxlen=32)

    def call(self, use: tap.Use, real: Callable[..., Any], *args: Any) -> Any:
        if use.group.world != self._world:  # the program made a world of its own, with other ranks
            return real(*args)
        op = use.signature.op
        if op == "recv":
            use = self._note_receive(use)
        tangled = op == "recv" and (use.group.key, use.tag) in self._tangled
        pattern, claims = _pattern(use, use.group.label, tangled)
        entry = self._record(pattern, claims, use, use.timeout)
        result = self._inside(entry, "", None, real, *args)
        work = tap.work_in(result)  # torch hands the caller this same object, if it is still alive
        if use.on_device and torch.cuda.is_current_stream_capturing():  # a query would spoil the CUDA graph
            self._close(entry)
        elif work is None and use.on_device:  # a blocking call, queued on the current stream
            entry.event, entry.holds_stream = torch.cuda.current_stream().record_event(), True
        elif work is None:
            self._close(entry)
        elif use.on_device or op not in _UNPOLLABLE:
            self._polled[work], entry.work = entry, work
        else:
            self._unpolled[work], self._latest.work = entry, work
        return result

    def wait(self, work: dist.Work, timeout: float | None, real: Callable[[dist.Work], Any]) -> Any:
        entry = self._polled.get(work) or self._unpolled.get(work)
        if entry is None:
            return real(work)
        result = self._inside(entry, "wait for ", timeout, real, work)
        if entry.pattern.on_device:  # only the stream has been told to wait
            entry.holds_stream = True
            return result
        self._close(entry)
        if entry.work is None:
            self._unpolled.pop(work, None)
            self._latest.work = None
        if entry.pattern.op == "recv" and entry.use and entry.use.peer is None:
            sender = entry.use.group.members[work._source_rank()]
            tangled = (inbox := (entry.use.group.key, entry.use.tag)) in self._tangled
            known, claims = _pattern(entry.use._replace(peer=sender), entry.pattern.group, tangled)
            known = known._replace(settles=(entry.pattern.lane, entry.position))
            self._close(self._record(known, claims, None, None))
            self._from_any[inbox] -= 1
            if not self._from_any[inbox]:
                self._tangled.discard(inbox)
        return result

    def create(self, creation: tap.Creation, proceed: Callable[[], Any]) -> Any:
        if creation.world != self._world or len(creation.members) == 1:
            return proceed()
        terms = (("members", creation.members),)
        call = Call(
            self._world[0], 0, f"make {creation.key}", 0, creation.members, MAKE_GROUP, creation.label, terms
        )
        made = self._blocking(call._replace(site=creation.site), None, creation.timeout, proceed)
        self._recent_groups.append(made)
        return made

    def first_use(self, use: tap.Use, members: tuple[int, ...], proceed: Callable[[], None]) -> None:
        """Record the wait for a communicator that the lazy-group model adds."""
        if use.group.world != self._world:
            return proceed()
        lane = f"first use {use.group.key} {members if use.is_pair else ''}"
        call = _pattern(use, use.group.label, False)[0]._replace(
            lane=lane, members=members, terms=(), splits=None
        )
        self._blocking(call._replace(needs_all=True, first_use=True), use, None, proceed)

    def unfinished(self) -> tuple[frozenset[int], frozenset[int], bool]:
        """The numbers of open calls, those that will soon time out, and whether one holds a stream."""
        with self._lock:
            self._sweep()
            entries = list(self._open.values())
        return (
            frozenset(entry.number for entry in entries),
            frozenset(entry.number for entry in entries if entry.expires_soon()),
            any(entry.holds_stream for entry in entries),
        )

    def _note_receive(self, use: tap.Use) -> tap.Use:
        inbox, others = (use.group.key, use.tag), set(use.group.members) - {self._world[0]}
        if use.peer is None and len(others) == 1:
            return use._replace(peer=others.pop())
        if self._from_any[inbox]:
            self._tangled.add(inbox)
        self._from_any[inbox] += use.peer is None
        return use

    def _record(
        self, pattern: Call, claims: tuple[Claim, ...], use: tap.Use | None, timeout: float | None
    ) -> _Open:
        with self._lock:
            number = self.calls = self.calls + 1
            position = self._positions[pattern.lane] = self._positions.get(pattern.lane, 0) + 1
            self._send((pattern, number, position, clock.now()))
            if len(self._open) > self._next_sweep:
                self._sweep()
            entry = self._open[number] = _Open(pattern, number, position, use, timeout)
        if claims and self._gate:
            self._gate.pass_through(pattern, position, claims)
        return entry

    def _blocking(
        self, call: Call, use: tap.Use | None, timeout: float | None, proceed: Callable[[], Any]
    ) -> Any:
        entry = self._record(call, claims_of(call), use, timeout)
        result = self._inside(entry, "first use by " if call.first_use else "", None, proceed)
        self._close(entry)
        return result

    def _inside(
        self, entry: _Open, prefix: str, timeout: float | None, real: Callable[..., Any], *args: Any
    ) -> Any:
        thread = threading.get_ident()
        self.waiting[thread] = entry, timeout
        if self._spans:
            call = entry.pattern
            self._send(Span(thread, clock.now(), prefix + call.op, call.group, call.site))
        try:
            return real(*args)
        except BaseException:
            self._close(entry)  # the program has been told, and may choose to go on without it
            raise
        finally:
            self.waiting.pop(thread, None)
            if self._spans:
                self._send(Span(thread, clock.now(), None))

    def _close(self, entry: _Open) -> None:
        self._open.pop(entry.number, None)
        if entry.work:
            self._polled.pop(entry.work, None)

    def _sweep(self) -> None:
        entries = list(self._open.values())
        forgotten = [entry for entry in entries if not (entry.work or entry.event)][:-_MOST_UNPOLLED]
        for entry in [entry for entry in entries if entry.has_finished()] + forgotten:
            self._close(entry)
        self._next_sweep = 2 * len(self._open)


@functools.lru_cache(maxsize=1024)  # programs repeat themselves
def _pattern(use: tap.Use, label: str, tangled: bool) -> tuple[Call, tuple[Claim, ...]]:
    rank, group, made = use.group.world[0], use.group, use.signature
    lane, members, needs_all = group.key, group.members, made.needs_all
    if made.op in POINT_TO_POINT:
        source, target = (rank, use.peer) if made.op == "send" else (use.peer, rank)
        lane = f"{group.key} {source}>{target} tag {use.tag}"
        if use.peer is not None:
            members, needs_all = tuple(sorted({rank, use.peer})), True
    call = Call(
        rank,
        number=0,
        lane=f"{lane} nccl" if use.on_device else lane,
        position=0,
        members=members,
        op=made.op,
        group=label,
        terms=() if tangled else made.terms,  # which send it will meet is not certain
        site=use.site,
        needs_all=needs_all,
        first_use=use.on_device and use.cold and not use.is_pair,
        on_device=use.on_device,
        splits=made.splits,
    )
    return call, claims_of(call)
