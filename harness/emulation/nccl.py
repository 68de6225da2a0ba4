"""ProcessGroupNCCL: its operations, and which communicator, stream and Work each one gets."""

import copy
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness._torch import cuda
from harness._torch.patches.cuda import provide
from harness._util import frames
from harness.emulation import devices, flight_recorder, refusals, runtime, shapes, transfers
from harness.emulation.communicator import Communicator, Transfer
from harness.emulation.cuda_api import NCCL_VERSION
from harness.emulation.runtime import native
from harness.emulation.unsupported import refusing

frames.mark(__file__, frames.Role.NATIVE)

_ROUTES = {"all_reduce": "tree", "barrier": "tree", "send": "pairs", "recv": "pairs"}
_ROUTES |= dict.fromkeys(("all_to_all", "gather", "scatter"), "all pairs")  # and the rest go round a ring
_uids = itertools.count()
Tensors = list[Tensor]


def _flat(parts: Tensors) -> Tensors:
    """newLikeFlat. Uneven parts are sent one by one."""
    if len({part.shape for part in parts}) > 1:
        return []
    with cuda.without_modes():
        return [parts[0].new_empty(len(parts), *parts[0].shape)]


class Options(native.Options):  # type: ignore[misc]
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__()
        self.is_high_priority_stream, self.config = is_high_priority_stream, SimpleNamespace()
        self.global_ranks_in_group: list[int] = []
        self.split_from: Any = None
        self.split_color = 0

    def __deepcopy__(self, memo: object) -> "Options":
        twin = Options(self.is_high_priority_stream)
        cuda.set_timeout(twin, cuda.timeout_of(self))
        twin.global_ranks_in_group = self.global_ranks_in_group
        return twin


class Group:
    """The methods have the names of c10d::Backend's."""

    def __init__(self, store: dist.Store, rank: int, size: int, options: Options | timedelta | None) -> None:
        self.options = options if isinstance(options, Options) else Options()
        if isinstance(options, timedelta):
            cuda.set_timeout(self.options, options)
        self._members = list(self.options.global_ranks_in_group or range(size))
        # On torch 2.7, the groups of one split have one name, and so one store.
        self._store, self._rank, self._size = (
            dist.PrefixStore(str(hash(tuple(self._members))), store),
            rank,
            size,
        )
        self.description = ""
        self._communicators: dict[tuple[int | None, int], Communicator] = {}  # by lone peer, and by GPU
        self._made: Counter[int | None] = Counter()
        self._batch: list[Transfer] | None = None
        self._eager_device: Any = None
        self._log: flight_recorder.GroupLog | None = None
        self._batch_waits, self._calls, self.splits = False, 0, 0
        waits = [os.environ.get(f"{prefix}NCCL_BLOCKING_WAIT") for prefix in ("TORCH_", "")]
        self._holds_tensors = cuda.MODERN_NCCL or os.environ.get("TORCH_NCCL_AVOID_RECORD_STREAMS") == "1"
        self._checks_for_nan = os.environ.get("TORCH_NCCL_NAN_CHECK") == "1"
        self._blocks_host = "1" in waits
        self.uid, self._extension = next(_uids), timedelta()

    def set_timeout(self, timeout: timedelta) -> None:
        cuda.set_timeout(self.options, timeout)

    def extend_timeout(self, by: timedelta) -> None:
        self._extension += by

    def _communicator(self, device: int, peer: int | None = None) -> Communicator:
        if (peer, device) not in self._communicators:
            pair = None if peer is None else sorted({self._rank, peer})
            self._made[peer] += 1
            store = dist.PrefixStore(f"{pair}/{self._made[peer]}", self._store)
            rank = pair.index(self._rank) if pair else self._rank
            members = [self._members[each] for each in pair] if pair else self._members
            timeout = cuda.timeout_of(self.options)
            self._communicators[peer, device] = Communicator(store, rank, members, device, timeout)
        return self._communicators[peer, device]

    def _issue(self, transfer: Transfer, options: Any = None, peer: int | None = None) -> Any:
        communicator = self._communicator([*transfer.reads, *transfer.writes][0].device.index, peer)
        communicator.name = runtime.listener.name_group(self.description, self._members)
        communicator.wait_at_least(cuda.timeout_of(self.options) + self._extension)
        communicator.connect(transfer.op, _ROUTES.get(transfer.op, "ring"))
        waits = cuda.MODERN_NCCL and not getattr(options, "asyncOp", True)
        if self._batch is not None:
            self._batch.append(transfer)
            self._batch_waits = waits
            return None
        return self._launch(communicator, [transfer], waits, batched=False)

    def _launch(self, communicator: Communicator, batch: list[Transfer], waits: bool, batched: bool) -> Any:
        self._calls += 1
        timeout = cuda.timeout_of(self.options)
        self._log = self._log or flight_recorder.GroupLog(self, self._members, self._rank, timeout)
        fails_at_once = False
        if shapes.is_on:
            batch = [each if each.start is transfers.to_self else transfers.on_shapes(each) for each in batch]
        elif self._checks_for_nan:
            # On an idle stream the check runs at once, so the call itself meets its error.
            is_idle = native.is_idle(torch.cuda.current_stream(communicator.stream.device))
            fails_at_once = is_idle and any(
                transfers.gives_nan(each.op, each.reads, each.writes) for each in batch
            )
            batch = [transfers.checking_for_nan(each, runtime.current_line()) for each in batch]
        ticket, op = communicator.enqueue(batch, self._log.record(batch, batched), waits), batch[0].op
        if fails_at_once:
            try:
                ticket.block_host()
            finally:  # as the watchdog would, so that `destroy_process_group` does not raise it again
                communicator.abort()
        tensors = [tensor for each in batch for tensor in (*each.reads, *each.writes, *each.scratch)]
        stashes = waits or (self._holds_tensors and op not in ("send", "recv"))
        for tensor in () if stashes else tensors:
            tensor.record_stream(communicator.stream)
        outputs = [tensor for each in batch for tensor in each.writes or each.reads]
        stash, is_barrier = tensors if stashes else [], op == "barrier"
        work = native.Work(ticket, communicator.stream, outputs, stash, is_barrier, self._blocks_host)
        if waits:
            native.wait(work)
        return None if waits else work

    def _together(self, batch: list[Transfer], options: Any) -> Any:
        if self._batch is not None:
            return [self._issue(transfer, options) for transfer in batch][-1]
        self.start_coalescing()
        try:
            for transfer in batch:
                self._issue(transfer, options)
        finally:
            work = self.end_coalescing()
        return work

    def start_coalescing(self) -> None:
        self._batch = []

    def end_coalescing(self) -> Any:
        batch, self._batch = transfers.with_own_messages_paired(self._batch or [], self._rank), None
        if not batch:
            return None
        device = [*batch[0].reads, *batch[0].writes][0].device.index
        return self._launch(self._communicator(device), batch, self._batch_waits, batched=True)

    def allreduce(self, tensors: Tensors, options: Any) -> Any:
        refusals.contiguous(refusals.only(tensors))
        return self.allreduce_coalesced(tensors, options)

    def allreduce_coalesced(self, tensors: Tensors, options: Any) -> Any:
        refusals.dense(*tensors)
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise TypeError("Tensors must have identical type")
        refusals.reduction(options.reduceOp, tensors[0])
        start = partial(transfers.all_reduce, options.reduceOp)
        return self._issue(Transfer("all_reduce", [], tensors, start), options)

    def reduce(self, tensors: Tensors, options: Any) -> Any:
        refusals.contiguous(refusals.only(tensors))
        refusals.reduction(options.reduceOp, tensors[0])
        sides = ([], tensors) if refusals.root(options.rootRank, self._size) == self._rank else (tensors, [])
        return self._issue(Transfer("reduce", *sides, partial(transfers.reduce, options.reduceOp)), options)

    def broadcast(self, tensors: Tensors, options: Any) -> Any:
        refusals.contiguous(refusals.only(tensors))
        sides = (tensors, []) if refusals.root(options.rootRank, self._size) == self._rank else ([], tensors)
        return self._issue(
            Transfer("broadcast", *sides, partial(transfers.broadcast, options.rootRank)), options
        )

    def allgather(self, outputs: list[Tensors], inputs: Tensors, options: Any) -> Any:
        refusals.contiguous(refusals.only(inputs))
        refusals.one_for_each(outputs[0], self._size)
        refusals.whole_and_part(outputs[0][self._rank], inputs[0], 1)
        transfer = Transfer("all_gather", inputs, outputs[0], transfers.all_gather, scratch=_flat(outputs[0]))
        return self._issue(transfer, options)

    def _allgather_base(self, output: Tensor, part: Tensor, options: Any) -> Any:
        refusals.contiguous(part, output)
        return self.allgather_into_tensor_coalesced([output], [part], options)

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        refusals.dense(*inputs, *outputs)
        batch = []
        for output, part in zip(outputs, inputs, strict=True):
            refusals.whole_and_part(output, part, self._size)
            batch.append(Transfer("all_gather", [part], [output], transfers.all_gather_into))
        return self._together(batch, options)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any) -> Any:
        refusals.contiguous(refusals.only(outputs))
        refusals.one_for_each(inputs[0], self._size)
        refusals.whole_and_part(inputs[0][self._rank], outputs[0], 1)
        refusals.reduction(options.reduceOp, outputs[0])
        start = partial(transfers.reduce_scatter, options.reduceOp, True)
        return self._issue(
            Transfer("reduce_scatter", inputs[0], outputs, start, scratch=_flat(inputs[0])), options
        )

    def _reduce_scatter_base(self, output: Tensor, whole: Tensor, options: Any) -> Any:
        return self.reduce_scatter_tensor_coalesced([output], [whole], options)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        refusals.dense(*inputs, *outputs)
        batch, start = [], partial(transfers.reduce_scatter, options.reduceOp, False)
        for output, whole in zip(outputs, inputs, strict=True):
            refusals.whole_and_part(whole, output, self._size)
            refusals.reduction(options.reduceOp, output)
            batch.append(Transfer("reduce_scatter", [whole], [output], start))
        return self._together(batch, options)

    def _roots_list(self, lists: list[Tensors], like: Tensor, root: int) -> Tensors:
        parts = lists[0] if refusals.root(root, self._size) == self._rank else []
        if root == self._rank:
            refusals.one_for_each(parts, self._size, like)
        refusals.dense(like, *parts)
        return parts

    def gather(self, outputs: list[Tensors], inputs: Tensors, options: Any) -> Any:
        parts = self._roots_list(outputs, refusals.only(inputs), options.rootRank)
        return self._issue(
            Transfer("gather", inputs, parts, partial(transfers.gather, options.rootRank)), options
        )

    def gather_into_tensor(self, output: Tensor, part: Tensor, options: Any) -> Any:
        if is_root := options.rootRank == self._rank:
            refusals.contiguous(output)
            refusals.whole_and_part(output, part, self._size)
        return self.gather([list(output.view(self._size, *part.shape))] if is_root else [], [part], options)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any) -> Any:
        parts = self._roots_list(inputs, refusals.only(outputs), options.rootRank)
        return self._issue(
            Transfer("scatter", parts, outputs, partial(transfers.scatter, options.rootRank)), options
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        refusals.contiguous(*outputs, *inputs)
        for parts in outputs, inputs:
            refusals.one_for_each(parts, self._size)
        return self._issue(Transfer("all_to_all", inputs, outputs, transfers.all_to_all), options)

    def alltoall_base(self, output: Tensor, whole: Tensor, expected: Any, sent: Any, options: Any) -> Any:
        refusals.contiguous(output, whole)
        sizes = (
            refusals.split_bytes(whole, sent, self._size),
            refusals.split_bytes(output, expected, self._size),
        )
        start = partial(transfers.all_to_all_single, *sizes)
        return self._issue(Transfer("all_to_all", [whole], [output], start), options)

    def send(self, tensors: Tensors, peer: int) -> Any:
        return self._message("send", tensors, [], peer)

    def recv(self, tensors: Tensors, peer: int) -> Any:
        return self._message("recv", [], tensors, peer)

    def _message(self, op: str, reads: Tensors, writes: Tensors, peer: int) -> Any:
        refusals.dense(refusals.only(reads or writes))
        if not 0 <= peer < self._size or (peer == self._rank and self._batch is None):
            raise dist.DistBackendError(
                f"NCCL error: invalid usage. Rank {self._rank} cannot {op} with {peer}."
            )
        if self._batch is not None or (cuda.MODERN_NCCL and self._eager_device is not None):
            return self._issue(Transfer(op, reads, writes, partial(getattr(transfers, op), peer), peer))
        start = partial(getattr(transfers, op), int(peer > self._rank))
        return self._issue(Transfer(op, reads, writes, start, peer), peer=peer)

    def barrier(self, options: Any) -> Any:
        used = [device for _, device in self._communicators]
        device = [*options.device_ids, *used, self._members[self._rank] % len(devices.visible())][0]
        start = partial(transfers.all_reduce, dist.ReduceOp(dist.ReduceOp.SUM))
        return self._issue(Transfer("barrier", [], [torch.zeros(1, device=f"cuda:{device}")], start), options)

    def connect_eagerly(self, device: torch.device) -> None:
        if self._eager_device is None:
            self._eager_device = device.index
            communicator = self._communicator(device.index)
            communicator.name = runtime.listener.name_group(self.description, self._members)
            if parent := self.options.split_from:
                parent.group.take_part_in_split(device)
            communicator.create()

    def take_part_in_split(self, device: torch.device) -> None:
        self.splits += 1
        if parent := self._communicators.get((None, device.index)):
            parent.split()

    def split(self, store: dist.Store, ranks: Sequence[int], given: Any) -> Any:
        self.take_part_in_split(device := torch.device("cuda", self._eager_device))
        if self._rank not in ranks:
            return None
        options = self.copy_options()
        cuda.set_timeout(options, cuda.timeout_of(given))
        options.global_ranks_in_group = [self._members[rank] for rank in ranks]
        part = native.ProcessGroupNCCL(store, ranks.index(self._rank), len(ranks), options)
        part.group.connect_eagerly(device)
        return part

    def is_connected(self) -> bool:
        return bool(self._communicators)

    def copy_options(self) -> Options:
        return copy.deepcopy(self.options)

    def sequence_number(self) -> int:
        return self._calls

    def flush(self) -> None:
        for communicator in self._communicators.values():
            communicator.flush()

    def shutdown(self) -> None:
        self.flush()
        self.abort()

    def abort(self) -> None:
        for communicator in list(self._communicators.values()):
            communicator.abort()


def install() -> None:
    flight_recorder.install()
    backend = native.ProcessGroupNCCL
    backend.Options, backend.NCCLConfig = Options, SimpleNamespace
    backend.options = property(lambda self: self.group.options)
    backend.comm_split_count = lambda self: self.group.splits
    backend.perform_nocolor_split = lambda self, device: self.group.take_part_in_split(device)
    backend.uid = property(lambda self: self.group.uid)
    backend.get_build_nccl_version = backend.get_runtime_nccl_version = staticmethod(lambda: NCCL_VERSION)
    cuda.give_nccl_backend(backend, refusing)
    provide(nccl_is_built=True, nccl_timeout=timedelta(minutes=10))
