"""torch's Flight Recorder for the emulated NCCL: a ring of recent calls, dumped in torch's own format."""

import functools
import itertools
import json
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any

import torch

from harness._torch import cuda
from harness._torch.patches.cuda import provide
from harness._util.frames import Role, mark, roles_of
from harness.emulation.communicator import Transfer

mark(__file__, Role.NATIVE)

_DEFAULT_SIZE = 2000 if cuda.RECORDS_FLIGHTS_BY_DEFAULT else 0
_now = functools.partial(time.time_ns)  # apart from the tests' mocks
# c10 has other names than Python for these, and capitalises the rest.
_SCALARS = {"float32": "Float", "float64": "Double", "float16": "Half", "bfloat16": "BFloat16"}
_SCALARS |= {"uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int", "int64": "Long"}
_SCALARS |= {"complex64": "ComplexFloat", "complex128": "ComplexDouble"}
Shapes = list[tuple[Sequence[int], torch.dtype]]


@dataclass(slots=True)
class _Entry:
    record_id: int
    log: "GroupLog"
    counts: tuple[int, int, int]  # of the group's collectives, messages and operations
    name: str
    is_p2p: bool
    inputs: Shapes
    outputs: Shapes
    stack: list[tuple[CodeType, int]]
    thread: threading.Thread
    created: int
    completed: int | None = None


@functools.cache
def _ring() -> deque[_Entry]:
    """As in torch, its size is read once, at the first call."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return deque(maxlen=max(int(size), 0) if size else _DEFAULT_SIZE)


_logs: list["GroupLog"] = []
_record_ids = itertools.count()


class GroupLog:
    """One group's part of the record. It keeps shapes, and never a tensor."""

    def __init__(self, group: Any, members: list[int], rank: int, timeout: timedelta) -> None:
        self.name, self.description, self.members = cuda.name_of_group(group), group.description, members
        self.rank, self.timeout, self.number = rank, timeout, len(_logs)
        self.collectives = self.messages = self.operations = 0
        self.enqueued = self.completed = -1
        if _ring().maxlen:
            _logs.append(self)

    def record(self, batch: Sequence[Transfer], batched: bool) -> functools.partial[None] | None:
        """Gives what to call once the batch has run. Only its last entry ever learns of that."""
        if not _ring().maxlen:
            return None
        is_p2p, stack = batch[0].op in ("send", "recv"), _stack()
        self.messages += is_p2p
        self.collectives += not is_p2p
        for transfer in batch:
            self.operations += 1
            entry = self._add(*_described(transfer, self.rank), is_p2p, stack)
        if len(batch) > 1 or (is_p2p and batched):
            entry = self._add("coalesced", [], [], is_p2p, stack)
        self.enqueued = self.messages if is_p2p else self.collectives
        return functools.partial(self._complete, entry, self.enqueued)

    def _add(self, name: str, inputs: Shapes, outputs: Shapes, is_p2p: bool, stack: Any) -> _Entry:
        counts, thread = (self.collectives, self.messages, self.operations), threading.current_thread()
        entry = _Entry(next(_record_ids), self, counts, name, is_p2p, inputs, outputs, stack, thread, _now())
        _ring().append(entry)
        return entry

    def _complete(self, entry: _Entry, count: int) -> None:
        entry.completed, self.completed = _now(), count


def _stack() -> list[tuple[CodeType, int]]:
    stack = []
    frame: FrameType | None = sys._getframe()
    while frame:
        stack.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return stack


def _described(transfer: Transfer, rank: int) -> tuple[str, Shapes, Shapes]:
    op, peer = transfer.op, rank if transfer.peer is None else transfer.peer
    inputs: Shapes = [(tensor.shape, tensor.dtype) for tensor in transfer.reads or transfer.writes]
    outputs: Shapes = [(tensor.shape, tensor.dtype) for tensor in transfer.writes or transfer.reads]
    if op in ("all_gather", "reduce_scatter"):
        parts = outputs if op == "all_gather" else inputs
        if len(parts) == 1:
            return f"_{op}_base", inputs, outputs
        if len(set(parts)) > 1:  # NCCL has no uneven form, so torch makes a batch of it
            return "coalesced", [], []
        parts[:] = [((len(parts), *parts[0][0]), parts[0][1])]
    names = {"barrier": "all_reduce_barrier", "send": f"send {rank}->{peer}", "recv": f"recv {rank}<-{peer}"}
    return names.get(op, op), inputs, outputs


def _scalar(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return _SCALARS.get(name, name.capitalize())


def _as_dict(entry: _Entry, never: int | None) -> dict[str, Any]:
    return {
        "record_id": entry.record_id,
        "pg_id": entry.log.number,
        "process_group": (entry.log.name, entry.log.description),
        "thread_name": entry.thread.name,
        "thread_id": str(entry.thread.ident),
        **dict(zip(("collective_seq_id", "p2p_seq_id", "op_id"), entry.counts, strict=True)),
        "profiling_name": f"nccl:{entry.name}",
        "time_created_ns": entry.created,
        "input_sizes": [list(shape) for shape, _ in entry.inputs],
        "input_dtypes": [_scalar(dtype) for _, dtype in entry.inputs],
        "output_sizes": [list(shape) for shape, _ in entry.outputs],
        "output_dtypes": [_scalar(dtype) for _, dtype in entry.outputs],
        "state": "completed" if entry.completed else "scheduled",  # "started" needs NCCL's timing events
        "time_discovered_started_ns": never,
        "time_discovered_completed_ns": entry.completed or never,
        "retired": bool(entry.completed),
        "timeout_ms": int(entry.log.timeout.total_seconds() * 1000),
        "is_p2p": entry.is_p2p,
    }


def _entries(only_active: bool | None) -> list[_Entry]:
    return [entry for entry in (_ring().copy() if _logs else ()) if not (only_active and entry.completed)]


def _heading(number: type[int] | type[str]) -> dict[str, Any]:
    return {
        "version": "2.10" if cuda.MODERN_NCCL else "2.4",
        "comm_lib_version": "emulated",
        "pg_config": {
            log.name: {"name": log.name, "desc": log.description, "ranks": str(log.members)} for log in _logs
        },
        "pg_status": {
            str(log.number): {
                "last_enqueued_collective": number(log.enqueued),
                "last_started_collective": number(-1),
                "last_completed_collective": number(log.completed),
            }
            for log in _logs
        },
    }


def _dump(
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
) -> bytes:
    @functools.cache  # as in torch, entries share their frames
    def frame(file: str, name: str, line: int) -> dict[str, Any]:
        return {"name": name, "filename": file, "line": line}

    def frames(entry: _Entry) -> dict[str, Any]:
        stack = [frame(code.co_filename, code.co_name, line or 0) for code, line in entry.stack]
        return {"frames": [each for each in stack if Role.NATIVE not in roles_of(each["filename"])]}

    dump = _heading(int)
    if includeCollectives is not False:
        dump["entries"] = [
            ({} if includeStackTraces is False else frames(entry)) | _as_dict(entry, None)
            for entry in _entries(onlyActive)
        ]
    return pickle.dumps(dump, protocol=2)


def _dump_as_json(includeCollectives: bool | None = None, onlyActive: bool | None = None) -> bytes:
    dump = _heading(str)
    if includeCollectives is not False and (entries := _entries(onlyActive)):
        dump["entries"] = [_as_dict(entry, 0) for entry in entries]
    return json.dumps(dump).encode()


def install() -> None:
    provide(dump_trace=_dump, dump_trace_as_json=_dump_as_json)
