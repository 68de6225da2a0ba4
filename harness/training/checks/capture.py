"""Takes a snapshot for the audit's rules, and values for the comparison, at each step of a driven run."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from harness._util import frames
from harness.mesh.plan import TENSOR, MeshPlan
from harness.training.checks.captured import Noted
from harness.training.checks.structure import planned_group
from harness.training.checks.subject import Run
from harness.training.keys import BUFFER, CLIPPED, LOSS, NORM, UPDATED, WEIGHT, Key
from harness.training.pieces import Pieces
from harness.training.rank import tensors
from harness.training.rank.parts import Part, contents_of, plain_name
from harness.training.rank.randomness import rng_states
from harness.training.rank.shards import digest, shard_of
from harness.training.rank.tensors import held_by
from harness.training.snapshot import REPLICATE, Axis, Mark, Role, Snapshot

frames.mark(__file__, frames.Role.OBSERVER)

_BOOKKEEPING = {"_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial"}  # of a scheduler


def model_shards(model: torch.nn.Module) -> tensors.Shards:
    """Its weights and buffers, less whatever is on meta."""
    contents = contents_of(model)
    buffers = {
        Key(BUFFER, name): shard_of(each) for name, each in contents.buffers.items() if not each.is_meta
    }
    return tensors.weights(contents.parts) | buffers


class Capture:
    """The observer of a run. `model` is the part of the run's model whose names count."""

    def __init__(self, run: Run, model: torch.nn.Module, plan: MeshPlan, clips: bool) -> None:
        self._run, self._model, self._plan, self._clips = run, model, plan, clips
        self.noted: list[Noted] = []  # the start, and then each step
        self._pieces: Pieces = {}
        self._marks: dict[Key, Mark] = {}
        self.after_update()

    @property
    def _parts(self) -> list[Part]:
        return contents_of(self._model).parts

    def _take(self, shards: tensors.Shards) -> None:
        self._pieces |= {key: shard.piece() for key, shard in shards.items()}
        # Buffers may go their own ways once training has begun.
        kinds = {WEIGHT: UPDATED, BUFFER: None} if self.noted else {}
        for key, shard in shards.items():
            if kind := kinds.get(key.kind, key.kind):
                self._marks[Key(kind, key.name)] = shard.mark()

    def after_backward(self, loss: float) -> None:
        self._take(tensors.gradients(self._parts))
        share = torch.tensor(loss / self._plan.world_size, dtype=torch.float64, device="cpu")
        self._pieces[LOSS] = shard_of(share).piece()._replace(term=(dist.get_rank(),))

    def before_update(self, norm: float | None) -> None:
        if norm is not None:
            self._pieces[NORM] = shard_of(torch.tensor(norm, dtype=torch.float64, device="cpu")).piece()
        if self._clips:
            self._take(tensors.gradients(self._parts, CLIPPED))

    def after_update(self) -> None:
        optimizer, parts = self._run.optimizer, self._parts
        self._take(model_shards(self._model) | tensors.optimizer_state(parts, optimizer))
        spread = set(map(id, held_by(optimizer))) - set(map(id, held_by(tensors.state_keeper(optimizer))))
        elsewhere = {part.name for part in parts if id(part.holder) in spread or part.is_hollow}
        facts = {"values": dict(self._values()), "rng": rng_states()}
        self.noted.append(Noted(self._snapshot(parts), self._pieces, facts, elsewhere))
        self._pieces, self._marks = {}, {}

    def _snapshot(self, parts: list[Part]) -> Snapshot:
        """The plan is the evidence of the layout: any ranks that hold the same part are replicas."""
        world = tuple(range(self._plan.world_size))
        roles = {key.name: Role(assumed=world) for key in self._marks}
        roles |= {part.name: Role(axes=(Axis(REPLICATE, world, False),)) for part in parts if part.axes}
        peers = tuple(sorted(planned_group(self._plan, TENSOR, dist.get_rank())))
        settings = tensors.settings(self._run.optimizer)
        return Snapshot(1, self._run.steps_done, (), self._marks, roles, settings, tensor_peers=peers)

    def _values(self) -> Iterator[tuple[str, Any]]:
        """What else a checkpoint must bring back, named in prose."""
        yield "the step count", self._run.steps_done
        for index, group in enumerate(tensors.settings(self._run.optimizer)):
            where = f" in group {index}" if index else ""
            yield from ((f"the optimizer's {key}{where}", value) for key, value in group.items())
        if self._run.scheduler:
            yield from _leaves("the scheduler's state", self._run.scheduler.state_dict())
        for name, module in self._model.named_modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                yield from _leaves(
                    f"the extra state of {plain_name(name) or 'the model'}", module.get_extra_state()
                )


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from () if key in _BOOKKEEPING else _leaves(f"{name}[{key!r}]", item)
    elif isinstance(value, torch.Tensor) and value.ndim:
        yield name, f"a tensor with digest {digest(shard_of(value).values):016x}"
    else:
        yield name, tensors.plain_value(value)
