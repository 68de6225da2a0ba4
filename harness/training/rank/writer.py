"""Writes a rank's side of each step into the record."""

import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from harness._util.errors import Finding, RunError
from harness.intercept import module_calls
from harness.training import MOST_STEPS, Request
from harness.training.pieces import Pieces
from harness.training.rank import tensors
from harness.training.rank.feeds import Call
from harness.training.rank.randomness import generator_digests
from harness.training.rank.step import Step
from harness.training.record import folder
from harness.training.snapshot import LeftOut, Wrote

_TF32 = 2.0**-10


class Writer:
    def __init__(self, request: Request, rank: int, send: Callable[[object], None]) -> None:
        self._request, self._rank, self._send = request, rank, send
        self._step, self._stopped = 0, False
        self._pieces: Pieces = {}
        self._generators: dict[str, int] = {}

    def begin(self, step: int) -> None:
        self._step, self._pieces = step, {}
        if step > (self._request.steps or MOST_STEPS):
            self._stop(None if self._request.steps else f"{MOST_STEPS} steps")

    def take(self, shards: tensors.Shards) -> None:
        if sum(shard.values.nbytes for shard in shards.values()) > self._request.size:
            self._stop(self._request.size_limit)
        if not self._stopped:
            self._pieces |= {key: shard.piece() for key, shard in shards.items()}

    def finish(self, lane: int, step: Step, calls: list[Call], has_kinks: bool) -> None:
        if self._stopped:
            return
        pieces, self._pieces = self._pieces, {}
        # Under ZeRO, each replica has something that the others lack.
        holds_all = len(step.held) >= sum(part.holder.requires_grad for part in step.parts)
        alike = holds_all and tensors.state_keeper(step.optimizer) is step.optimizer
        copies = {part.name: part.copy_of for part in step.parts if alike}
        arrays, index = {}, []
        for key, piece in pieces.items():
            values = np.asarray(piece.values, order="C")
            if copies.get(key.name) is None:  # safetensors has no complex128
                arrays[folder.entry(key)] = (
                    values.astype(np.complex64) if values.dtype.kind == "c" else values
                )
            place = {"shape": piece.shape, "box": piece.box, "term": piece.term, "block": piece.block}
            index.append(
                key._asdict() | place | {"dtype": piece.dtype, "checksum": zlib.crc32(values.tobytes())}
            )
        groups = {
            id(each): n for n, group in enumerate(step.optimizer.param_groups) for each in group["params"]
        }
        facts = self._context(step, calls) | {
            "pieces": index,
            "settings": tensors.settings(step.optimizer),
            "groups": {part.name: groups[id(part.holder)] for part in step.held},
            "kinks": has_kinks,
        }
        data = safetensors.numpy.save(arrays, {"step": json.dumps(facts)})
        try:
            self._write(folder.file_name(self._step, lane, self._rank), data)
        except OSError as error:
            self._stopped = True
            what = f"the record cannot be written in {self._request.path}: {error.strerror}."
            self._send(
                Finding(RunError, "RunError", what, "Every rank must be able to write in that folder.")
            )

    def _write(self, name: str, data: bytes) -> None:
        if folder.size_of(self._request.path) + len(data) > self._request.size:
            self._stop(self._request.size_limit)
        else:
            (self._request.path / name).write_bytes(data)
            self._send(Wrote(self._step, name, len(data), zlib.crc32(data)))

    def _context(self, step: Step, calls: list[Call]) -> dict[str, Any]:
        """What may explain a difference."""
        now, earlier = generator_digests(), self._generators
        start, self._generators = calls[0].generators if calls else now, now
        fed = [] if min(step.tensor_peers, default=self._rank) < self._rank else calls
        dtypes = module_calls.dtypes | {part.holder.dtype for part in step.parts}
        epsilons = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point]
        if any(part.holder.is_cuda for part in step.parts) and torch.backends.cuda.matmul.allow_tf32:
            epsilons.append(_TF32)
        return {
            "optimizer": type(tensors.state_keeper(step.optimizer)).__name__,
            "calls": len(fed),
            "rows": sum(call.row_count for call in fed),
            "inputs": sum(call.row_sum for call in fed) % 2**64,
            "generators": start,
            "drawn_before": [name for name in start if earlier.get(name, start[name]) != start[name]],
            "drawn_during": [name for name in start if now[name] != start[name]],
            "epsilon": max(epsilons, default=0.0),
        }

    def _stop(self, limit: str | None) -> None:
        if not self._stopped:
            self._stopped, self._pieces = True, {}
            self._send(LeftOut(self._step, limit))
