"""Each of NCCL's operations as calls of gloo. Like NCCL, they see memory in its order, and not shapes."""

import atexit
import contextlib
from collections import defaultdict, deque
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness._util import timing
from harness.emulation.communicator import Transfer
from harness.emulation.runtime import Line, native
from harness.emulation.workers import wait_for_gloo

_Op: Any = dist.ReduceOp.RedOpType
Tensors = list[Tensor]
_SMALL_SEND, _SLOTS = 16384, 8  # NCCL_P2P_LL_THRESHOLD and NCCL_STEPS
_buffered: dict[tuple[Any, int], deque[Any]] = defaultdict(deque)  # by gloo and peer


def _flat(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.as_strided((tensor.numel(),), (1,))


def _bytes(tensor: Tensor) -> Tensor:
    return _flat(tensor).view(torch.uint8)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([_bytes(part.contiguous()) for part in parts])


def _spread(data: Tensor, parts: Sequence[Tensor]) -> None:
    for part, piece in zip(parts, data.split([part.nbytes for part in parts]), strict=True):
        if part.numel():
            part.copy_(piece.view(part.dtype).view(part.shape))


def _reduced(gloo: Any, values: Tensor, op: Any) -> Tensor:
    """In place. NCCL scales floats before it sums them, so that an average cannot overflow."""
    if values.is_floating_point() and values.itemsize == 1:  # gloo has no float8
        return values.copy_(_reduced(gloo, values.float(), op))
    kind, factor = op.__getstate__()
    kind, options = _Op(kind), dist.AllreduceOptions()
    if values.dtype == torch.bool:
        values, kind = values.view(torch.uint8), _Op.MAX if kind == _Op.SUM else kind
    if kind == _Op.PREMUL_SUM:
        values.mul_(native.on_host(factor) if isinstance(factor, Tensor) else factor)
    elif kind == _Op.AVG and values.is_floating_point():
        values.div_(gloo.size())
    options.reduceOp = dist.ReduceOp(_Op.SUM if kind in (_Op.AVG, _Op.PREMUL_SUM) else kind)
    wait_for_gloo(gloo.allreduce([values], options))
    if kind == _Op.AVG and not values.is_floating_point():
        values.div_(gloo.size(), rounding_mode="trunc")
    return values


def all_reduce(op: Any, gloo: Any, reads: Tensors, writes: Tensors) -> None:
    for tensor in writes:
        _reduced(gloo, _flat(tensor), op)


def reduce(op: Any, gloo: Any, reads: Tensors, writes: Tensors) -> None:
    total = _reduced(gloo, _flat((reads or writes)[0]).clone(), op)
    for tensor in writes:
        _bytes(tensor).copy_(_bytes(total))


def reduce_scatter(op: Any, listed: bool, gloo: Any, reads: Tensors, writes: Tensors) -> None:
    (result,), rank = writes, gloo.rank()
    parts = [_flat(part.contiguous() if listed else part) for part in reads]
    start = sum(map(len, parts[:rank])) if listed else rank * len(_flat(result))
    _bytes(result).copy_(_bytes(_reduced(gloo, torch.cat(parts), op)[start:][: len(_flat(result))]))


def broadcast(root: int, gloo: Any, reads: Tensors, writes: Tensors) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank = root
    return gloo.broadcast([_bytes((reads or writes)[0])], options)


def all_gather_into(gloo: Any, reads: Tensors, writes: Tensors) -> Any:
    # The input may be a part of the output.
    return gloo.allgather([list(_bytes(writes[0]).tensor_split(gloo.size()))], [_bytes(reads[0]).clone()])


def exchange(sent: Sequence[int], expected: Sequence[int], gloo: Any, data: Tensor) -> Tensor:
    """Sizes are in bytes, by member."""
    received = data.new_empty(sum(expected))
    wait_for_gloo(gloo.alltoall_base(received, data, list(expected), list(sent), dist.AllToAllOptions()))
    return received


def all_gather(gloo: Any, reads: Tensors, writes: Tensors) -> None:
    mine, sizes = _bytes(reads[0]), [part.nbytes for part in writes]
    _spread(exchange([len(mine)] * gloo.size(), sizes, gloo, mine.repeat(gloo.size())), writes)


def all_to_all(gloo: Any, reads: Tensors, writes: Tensors) -> None:
    sent, expected = ([part.nbytes for part in parts] for parts in (reads, writes))
    _spread(exchange(sent, expected, gloo, _joined(reads)), writes)


def all_to_all_single(
    sent: list[int], expected: list[int], gloo: Any, reads: Tensors, writes: Tensors
) -> None:
    _bytes(writes[0]).copy_(exchange(sent, expected, gloo, _bytes(reads[0])))


def _only(root: int, size: int, gloo: Any) -> list[int]:
    return [size * (rank == root) for rank in range(gloo.size())]


def gather(root: int, gloo: Any, reads: Tensors, writes: Tensors) -> None:
    mine = _bytes(reads[0])
    received = exchange(_only(root, len(mine), gloo), [len(mine) * bool(writes)] * gloo.size(), gloo, mine)
    for part, piece in zip(writes, received.tensor_split(len(writes) or 1), strict=False):
        _bytes(part).copy_(piece)


def scatter(root: int, gloo: Any, reads: Tensors, writes: Tensors) -> None:
    mine = _bytes(writes[0])
    data = torch.cat([mine[:0], *map(_bytes, reads)])
    mine.copy_(exchange([len(mine) * bool(reads)] * gloo.size(), _only(root, len(mine), gloo), gloo, data))


def send(peer: int, gloo: Any, reads: Tensors, writes: Tensors) -> Any:
    """Once a first send has connected the two, a small one waits in the peer's buffer for its receive."""
    is_connected, waiting = (gloo, peer) in _buffered, _buffered[gloo, peer]
    if not is_connected or reads[0].nbytes > _SMALL_SEND:
        return gloo.send([_bytes(reads[0])], peer, 0)
    waiting.append(gloo.send([_bytes(reads[0]).clone()], peer, 0))
    return waiting.popleft() if len(waiting) > _SLOTS else None


@atexit.register
def _deliver() -> None:
    with contextlib.suppress(RuntimeError):
        for waiting in list(_buffered.values()):
            while waiting:
                waiting.popleft().wait(timedelta(seconds=timing.LATE_RECEIVE))


def recv(peer: int, gloo: Any, reads: Tensors, writes: Tensors) -> Any:
    return gloo.recv([_bytes(writes[0])], peer, 0)


def to_self(gloo: Any, reads: Tensors, writes: Tensors) -> None:
    _bytes(writes[0]).copy_(_bytes(reads[0]))


def with_own_messages_paired(batch: list[Transfer], rank: int) -> list[Transfer]:
    """gloo cannot send a rank's message to itself."""
    own = [each for each in batch if each.op in ("send", "recv") and each.peer == rank]
    sends, receives = ([each for each in own if each.op == op] for op in ("send", "recv"))
    if len(sends) != len(receives):
        raise dist.DistBackendError(
            "NCCL error: invalid usage. A send to oneself needs its recv in the batch."
        )
    copies = [Transfer("send", a.reads, b.writes, to_self) for a, b in zip(sends, receives, strict=True)]
    return [each for each in batch if not any(each is mine for mine in own)] + copies


def gives_nan(op: str, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> bool:
    """TORCH_NCCL_NAN_CHECK looks at what a rank gives, and not at what it is about to receive."""
    given = reads or (writes if op in ("all_reduce", "reduce") else [])
    return any(each.is_floating_point() and native.on_host(each).isnan().any() for each in given)


def checking_for_nan(transfer: Transfer, line: Line) -> Transfer:
    def start(gloo: Any, reads: Tensors, writes: Tensors) -> Any:
        if gives_nan(transfer.op, reads, writes):
            raise RuntimeError(f"TORCH_NCCL_NAN_CHECK found a NaN in its input, at {line}")
        return transfer.start(gloo, reads, writes)

    return transfer._replace(start=start)


def _meet(transfer_op: str, start: Any, gloo: Any, reads: Tensors, writes: Tensors) -> Any:
    token = [torch.zeros(1, dtype=torch.uint8)]
    if transfer_op in ("send", "recv"):
        return start(gloo, token, token) if start.func is recv else gloo.send(token, *start.args, 0)
    return gloo.allreduce(token, dist.AllreduceOptions())


def on_shapes(transfer: Transfer) -> Transfer:
    """A large one still meets its peers, but moves one byte. Every member must come to the same choice."""
    tensors = [*transfer.reads, *transfer.writes]
    is_float = tensors[0].is_floating_point()
    if transfer.op == "all_to_all":
        is_large = is_float
    else:
        is_large = any(native.is_large(each.nbytes, each.dtype) for each in tensors)
    if is_large or is_float or any(native.is_made_up(each.untyped_storage()) for each in tensors):
        for tensor in transfer.writes:
            native.make_up(tensor)
    return transfer._replace(start=partial(_meet, transfer.op, transfer.start)) if is_large else transfer
