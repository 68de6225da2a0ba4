"""Turns what the tap sees on this rank into records, and keeps track of what has not finished."""

import functools
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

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
    has_finished: Callable[[], bool] | None = None
    holds_stream: bool = False  # later device work is queued behind it

    def expires_soon(self) -> bool:
        timeout = self.timeout or (self.use and self.use.group.timeout(self.use.on_device))
        return bool(timeout and timeout < SHORT_TIMEOUT)


class Recorder(tap.Listener):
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
        self._works: weakref.WeakKeyDictionary[dist.Work, _Open] = weakref.WeakKeyDictionary()
        self._latest = threading.local()
        # By group and tag: open receives from any rank, and where one overlaps another receive.
        self._from_any: Counter[tuple[str, int]] = Counter()
        self._tangled: set[tuple[str, int]] = set()
        # Keeps their connections open after destroy_process_group, so that a peer still waiting
        # is reported as waiting for this rank, and is not blamed for a broken connection.
        self._recent_groups: deque[Any] = deque(maxlen=32)

    def call(self, use: tap.Use, proceed: Callable[[], Any]) -> Any:
        if use.group.world != self._world:  # the program made a world of its own, with other ranks
            return proceed()
        op = use.signature.op
        if op == "recv":
            use = self._note_receive(use)
        entry = self._record(*self._describe(use), use, use.timeout)
        result = self._inside(entry, "", None, proceed)
        work = tap.work_in(result)
        if work is not None:
            self._works[work] = entry
            self._latest.work = work  # torch hands the caller this same object, if it is still alive
        if use.on_device:
            self._follow_on_device(entry, work)
        elif work is None:
            self._close(entry)
        elif op not in _UNPOLLABLE:
            entry.has_finished = work.is_completed
        return result

    def wait(self, work: dist.Work, timeout: float | None, proceed: Callable[[], Any]) -> Any:
        entry = self._works.get(work)
        if entry is None:
            return proceed()
        result = self._inside(entry, "wait for ", timeout, proceed)
        if entry.pattern.on_device:  # only the stream has been told to wait
            entry.holds_stream = True
            return result
        self._close(entry)
        del self._works[work]
        self._latest.work = None
        if entry.pattern.op == "recv" and entry.use and entry.use.peer is None:
            sender = entry.use.group.members[work._source_rank()]
            known, claims = self._describe(entry.use._replace(peer=sender))
            known = known._replace(settles=(entry.pattern.lane, entry.position))
            self._close(self._record(known, claims, None, None))
            self._from_any[inbox := (entry.use.group.key, entry.use.tag)] -= 1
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
        call = self._describe(use)[0]._replace(lane=lane, members=members, terms=(), splits=None)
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

    def _describe(self, use: tap.Use) -> tuple[Call, tuple[Claim, ...]]:
        tangled = use.signature.op == "recv" and (use.group.key, use.tag) in self._tangled
        return _pattern(use, use.group.label, tangled)

    def _record(
        self, pattern: Call, claims: tuple[Claim, ...], use: tap.Use | None, timeout: float | None
    ) -> _Open:
        with self._lock:
            number = self.calls = self.calls + 1
            position = self._positions[pattern.lane] = self._positions.get(pattern.lane, 0) + 1
            self._send((pattern, number, position, time.time()))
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

    def _inside(self, entry: _Open, prefix: str, timeout: float | None, proceed: Callable[[], Any]) -> Any:
        thread = threading.get_ident()
        self.waiting[thread] = entry, timeout
        if self._spans:
            call = entry.pattern
            self._send(Span(thread, time.time(), prefix + call.op, call.group, call.site))
        try:
            return proceed()
        except BaseException:
            self._close(entry)  # the program has been told, and may choose to go on without it
            raise
        finally:
            self.waiting.pop(thread, None)
            if self._spans:
                self._send(Span(thread, time.time(), None))

    def _follow_on_device(self, entry: _Open, work: dist.Work | None) -> None:
        if torch.cuda.is_current_stream_capturing():  # a query would spoil the CUDA graph
            self._close(entry)
        elif work is None:  # a blocking call, queued on the current stream
            entry.has_finished, entry.holds_stream = torch.cuda.current_stream().record_event().query, True
        else:
            entry.has_finished = work.is_completed

    def _close(self, entry: _Open) -> None:
        with self._lock:
            self._open.pop(entry.number, None)
            entry.has_finished = None  # lets go of the Work and its tensors

    def _sweep(self) -> None:
        entries = list(self._open.values())
        forgotten = [entry for entry in entries if entry.has_finished is None][:-_MOST_UNPOLLED]
        for entry in [entry for entry in entries if entry.has_finished and entry.has_finished()] + forgotten:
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
