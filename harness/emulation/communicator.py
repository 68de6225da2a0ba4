"""One of NCCL's communicators: how its members meet, and the order of its calls."""

import os
import select
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from harness._torch import cuda
from harness._util import timing
from harness.emulation import absent, devices, graphs, models, runtime
from harness.emulation.runtime import Collective, StreamOwner, native
from harness.emulation.workers import run_later, wait_for_gloo

_now = partial(time.monotonic)  # apart from the tests' mocks
_living: "weakref.WeakSet[Communicator]" = weakref.WeakSet()


class Transfer(NamedTuple):
    """One operation. `start` gets gloo and the tensors' host twins, and may return gloo's Work."""

    op: str
    reads: Sequence[torch.Tensor]
    writes: Sequence[torch.Tensor]
    start: Callable[[Any, list[torch.Tensor], list[torch.Tensor]], Any]
    peer: int | None = None  # of a send or recv, by rank in the group
    scratch: Sequence[torch.Tensor] = ()  # what ProcessGroupNCCL would allocate for it


class Communicator:
    def __init__(
        self, store: dist.Store, rank: int, members: list[int], device: int, timeout: timedelta
    ) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, len(members), timeout
        self._here, self._splits, self._buffers = absent.among(members), 0, 0
        self.name = ""
        self.stream = native.new_stream(device)
        self.aborted = False
        self._gloo: Any = None
        self._bare_gloo: Any = None
        self._has_run = False
        self._connected: set[str] = set()
        self._tickets: deque[Any] = deque()
        self._latest: Collective | None = None
        _living.add(self)

    def create(self) -> None:
        """Blocks until every member has come."""
        node = os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
        device = self.stream.device_index
        devices.make_context(device, runtime.current_line())
        gpus = self._meet("gpu", f"{node} {(own := devices.visible()[device])}")
        if len(set(gpus)) < len(gpus):
            first, second = [rank for rank, gpu in zip(self._here, gpus, strict=True) if gpus.count(gpu) > 1][
                :2
            ]
            raise dist.DistBackendError(
                f"NCCL error: invalid usage. Duplicate GPU detected : rank {first} and rank {second} both on "
                f"emulated CUDA device {gpus[self._here.index(first)].split()[-1].decode()}. Give each rank "
                "its own, as with torch.cuda.set_device(local_rank)."
            )
        places = [gpu.decode().rpartition(" ") for gpu in gpus]
        devices.connected(own, [int(gpu) for host, _, gpu in places if host == node])
        if devices.counts_overhead and self._size > 1:
            devices.hold(device, models.COMMUNICATOR)
            self._buffers = models.COMMUNICATOR
        store, rank = dist.PrefixStore("gloo", self._store), self._here.index(self._rank)
        self._gloo = self._bare_gloo = dist.ProcessGroupGloo(store, rank, len(self._here), self._timeout)
        if len(self._here) < self._size:
            self._gloo = absent.Partial(self._gloo, self._rank, self._size, self._here)

    def wait_at_least(self, timeout: timedelta) -> None:
        """It is never lowered, as a limit for GPUs may be too short here, and the watch finds the hangs."""
        if timeout > self._timeout:
            self._timeout = timeout
            if self._bare_gloo:
                cuda.set_gloos_timeout(self._bare_gloo, timeout)

    def split(self) -> None:
        """ncclCommSplit, which every member must call."""
        self._refuse_if_aborted()
        self._splits += 1
        self._meet(f"split {self._splits}", "")

    def _meet(self, topic: str, word: str) -> list[bytes]:
        keys, began, spinner = [f"{topic}/{rank}" for rank in self._here], _now(), None
        self._store.set(f"{topic}/{self._rank}", word)
        try:
            while not self._store.check(keys):
                self._refuse_if_aborted()
                if (waited := _now() - began) > self._timeout.total_seconds():
                    raise dist.DistBackendError(f"Timed out in the first use of {self.name}.")
                spinner = spinner or (native.Spinner() if waited > timing.SPIN_AFTER else None)
                select.select([], [], [], min(0.0002 + waited / 8, 0.02))
        finally:
            if spinner:
                spinner.dismiss()
        return self._store.multi_get(keys)

    def _refuse_if_aborted(self) -> None:
        if self.aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self._rank}.")

    def connect(self, op: str, route: str) -> None:
        """NCCL connects each route at its first use. The first collective blocks, even after `create`."""
        self._refuse_if_aborted()
        if route in self._connected:
            return
        for other in list(_living) if self._size > 1 else ():
            if other is not self and other._latest and not other._tickets[-1].is_known_to_host():
                runtime.listener.hazard(Collective(op, self.name, runtime.current_line()), other._latest)
        is_collective = route != "pairs"
        if self._gloo is None:
            self.create()
        elif is_collective and not self._has_run:
            self._meet("first collective", "")
        self._has_run |= is_collective
        self._connected.add(route)

    def enqueue(self, transfers: Sequence[Transfer], done: Callable[[], None] | None, inline: bool) -> Any:
        """They run as one kernel, so that a batch's sends and receives do not wait for each other.

        An `inline` one is on the current stream, but still takes its turn among this communicator's.
        """
        name, gloo = self.name, self._gloo
        op = transfers[0].op if len({each.op for each in transfers}) == 1 else "batch_isend_irecv"
        runtime.stream_owners[self.stream.stream_id] = StreamOwner(group=name)
        starts = [
            partial(start, gloo, [*map(native.on_host, reads)], [*map(native.on_host, writes)])
            for _, reads, writes, start, *_ in transfers
        ]
        reads = [tensor for each in transfers for tensor in each.reads]
        writes = [tensor for each in transfers for tensor in each.writes]
        stream = torch.cuda.current_stream(self.stream.device_index) if inline else self.stream
        native.follow(stream, self.stream)
        if (graph := graphs.capturing) and native.is_captured(torch.cuda.current_stream(stream.device)):
            graph.keep(uses := [(each, False) for each in reads] + [(each, True) for each in writes])
            graph.add(lambda seed: _run(starts, f"{op} on {name}", None), None, uses, self.stream)
        ticket = native.enqueue(stream, op, reads, writes)
        native.follow(self.stream, stream)
        while self._tickets and self._tickets[0].has_finished():
            self._tickets.popleft()
        self._tickets.append(ticket)
        self._latest = Collective(op, name, runtime.current_line()) if self._size > 1 else None
        run_later(ticket, partial(_run, starts, f"{op} on {name}", done))
        return ticket

    def flush(self) -> None:
        if self._tickets and not self.aborted:
            self._tickets[-1].block_host()

    def abort(self) -> None:
        self.aborted = True
        devices.hold(self.stream.device_index, -self._buffers)
        self._buffers = 0
        for ticket in list(self._tickets):
            ticket.finish("")


def abort_on(stream_id: int) -> None:
    """A wait that times out aborts its call's communicator."""
    for communicator in list(_living):
        if communicator.stream.stream_id == stream_id:
            communicator.abort()


def _run(starts: Sequence[Callable[[], Any]], what: str, done: Callable[[], None] | None) -> None:
    try:
        for work in filter(None, [start() for start in starts]):
            wait_for_gloo(work)
    except RuntimeError as error:
        raise RuntimeError(f"NCCL's {what}: {error}") from None
    if done:
        done()
