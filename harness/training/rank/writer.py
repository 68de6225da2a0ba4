"""Writes a rank's side of each step into the record."""

import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from harness._torch.training_graph import Rounding, uses_tf32
from harness._util.errors import Finding, RunError
from harness.training import MOST_STEPS, Request
from harness.training.keys import BUFFER, OUTSIDE, Key
from harness.training.pieces import Pieces
from harness.training.rank import tensors
from harness.training.rank.copies import Copies
from harness.training.rank.randomness import rng_digests
from harness.training.rank.shards import shard_of
from harness.training.rank.step import Step
from harness.training.rank.traffic import Traffic
from harness.training.record import folder
from harness.training.snapshot import REPLICATE, LeftOut, Wrote

_TF32 = 2.0**-10


class Writer:
    def __init__(self, request: Request, send: Callable[[object], None]) -> None:
        self._request, self._send, self._copies = request, send, Copies()
        self._step, self.is_open = 0, True
        self._pieces: Pieces = {}
        self._rng: dict[str, int] = {}

    def begin(self, step: int) -> None:
        self._step, self._pieces = step, {}
        if step > (self._request.steps or MOST_STEPS):
            self._stop(None if self._request.steps else f"{MOST_STEPS} steps")

    def take(self, shards: tensors.Shards) -> None:
        if sum(shard.values.nbytes for shard in shards.values()) > self._request.size:
            self._stop(self._request.size_limit)
        if self.is_open:
            self._pieces |= {key: shard.piece() for key, shard in shards.items()}

    def take_the_rest(self, step: Step) -> None:
        """What changes in training, though no optimizer holds it."""
        if self.is_open:
            self.take({Key(BUFFER, name): shard_of(buffer) for name, buffer in step.buffers().items()})
            self.take(self._copies.changed(step, self._step))

    def finish(self, rank: int, optimizer: int, step: Step, traffic: Traffic, frozen_epsilon: float) -> None:
        if not self.is_open:
            return
        pieces, self._pieces = self._pieces, {}
        arrays, index, elsewhere = {}, [], _kept_by_a_lower_rank(rank, step)
        for key, piece in pieces.items():
            values = np.asarray(piece.values, order="C")
            if key.kind in (BUFFER, OUTSIDE) or key.name not in elsewhere:  # safetensors has no complex128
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
        facts = {
            **self._context(rank, step, traffic),
            **_precision(step, traffic),
            "frozen": frozen_epsilon,
            "pieces": index,
            "settings": tensors.settings(step.optimizer),
            "groups": {part.name: groups[id(part.holder)] for part in step.held},
        }
        data = safetensors.numpy.save(arrays, {"step": json.dumps(facts)})
        try:
            self._write(folder.file_name(self._step, optimizer, rank), data)
        except OSError as error:
            self.is_open = False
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

    def _context(self, rank: int, step: Step, traffic: Traffic) -> dict[str, Any]:
        """What may explain a difference."""
        calls = [] if step.work.is_used else step.work.calls
        now, earlier = rng_digests(), self._rng
        start, self._rng = calls[0].rng if calls else now, now
        fed = [call for call in calls if not (call.takes_activations and traffic.stage_peers)]
        fed = [] if min(step.tensor_peers, default=rank) < rank else fed
        return {
            "optimizer": type(tensors.state_keeper(step.optimizer)).__name__,
            "is_stage": bool(traffic.stage_peers),
            "calls": len(fed),
            "rows": sum(call.count for call in fed),
            "inputs": sum(call.total for call in fed) % 2**64,
            "generators": start,
            "drawn_before": [name for name in start if earlier.get(name, start[name]) != start[name]],
            "drawn_during": [name for name in start if now[name] != start[name]],
        }

    def _stop(self, limit: str | None) -> None:
        if self.is_open:
            self.is_open, self._pieces = False, {}
            self._send(LeftOut(self._step, limit))


def _kept_by_a_lower_rank(rank: int, step: Step) -> set[str]:
    """Under ZeRO or `join`, each replica has something that the others lack."""
    shares_out = any(
        part.holder.requires_grad and id(part.holder) not in step.claimed for part in step.trained_parts()
    )
    if shares_out or step.join or tensors.state_keeper(step.optimizer) is not step.optimizer:
        return set()
    parts = step.held + step.rest
    return {
        part.name
        for part in parts
        if any(axis.name == REPLICATE and axis.ranks[0] < rank for axis in part.axes)
    }


def _precision(step: Step, traffic: Traffic) -> dict[str, Any]:
    """Of the backward passes that reached each parameter. A master copy's may be any of them."""
    passes, epsilons, non_smooth = step.work.roundings, {}, []
    unknown = Rounding(max((each.epsilon for each in passes), default=0))
    is_tf32 = any(part.holder.is_cuda for part in step.held) and uses_tf32()
    for part in step.held:
        own = step.work.leaves.get(leaf := part.leaf or id(part.holder), unknown)
        stored = tensors.epsilon_of([part.holder.dtype, *traffic.dtypes])
        epsilons[part.name] = max(own.epsilon, stored, _TF32 if is_tf32 else 0)
        if own is unknown or any(leaf in each.non_smooth for each in passes):
            non_smooth.append(part.name)
    counts = {name: sum(getattr(each, name) for each in passes) for name in ("relus", "active", "switches")}
    return {"epsilons": epsilons, "non_smooth": non_smooth, **counts}
