"""Notes what a rank holds at each step of a driven run, as the audit does, with no collective."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from harness._util import frames
from harness.training.checks.captured import Captured, CapturedStep, State
from harness.training.checks.subject import Run
from harness.training.keys import BUFFER, CLIPPED, Key
from harness.training.pieces import Pieces
from harness.training.rank import tensors
from harness.training.rank.parts import contents_of, plain_name
from harness.training.rank.randomness import rng_states
from harness.training.rank.shards import digest, shard_of
from harness.training.rank.tensors import held_by

frames.mark(__file__, frames.Role.OBSERVER)

_BOOKKEEPING = {"_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial"}  # of a scheduler


def pieces_of(shards: tensors.Shards) -> Pieces:
    return {key: shard.piece() for key, shard in shards.items()}


def model_pieces(model: torch.nn.Module) -> Pieces:
    """Its weights and buffers, less whatever is on meta."""
    layout = contents_of(model)
    buffers = {Key(BUFFER, name): shard_of(each) for name, each in layout.buffers.items() if not each.is_meta}
    return pieces_of(tensors.weights(layout.parts) | buffers)


class Capture:
    """The observer of a run. `model` is the part of the run's model whose names count."""

    def __init__(self, run: Run, model: torch.nn.Module, built: Pieces, clips: bool) -> None:
        self.run, self._model, self._clips = run, model, clips
        self.captured = Captured(built, self._state(), self._held_elsewhere())

    def _state(self) -> State:
        run, parts = self.run, contents_of(self._model).parts
        pieces = model_pieces(self._model) | pieces_of(tensors.optimizer_state(parts, run.optimizer))
        return State(pieces, dict(self._values()), run.steps_done, rng_states())

    def _values(self) -> Iterator[tuple[str, Any]]:
        for index, group in enumerate(tensors.settings(self.run.optimizer)):
            where = f" in group {index}" if index else ""
            yield from ((f"the optimizer's {key}{where}", value) for key, value in group.items())
        if self.run.scheduler:
            yield from _leaves("the scheduler's state", self.run.scheduler.state_dict())
        for name, module in self._model.named_modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                yield from _leaves(
                    f"the extra state of {plain_name(name) or 'the model'}", module.get_extra_state()
                )

    def _held_elsewhere(self) -> set[str]:
        optimizer, parts = self.run.optimizer, contents_of(self._model).parts
        spread = set(map(id, held_by(optimizer))) - set(map(id, held_by(tensors.state_keeper(optimizer))))
        return {part.name for part in parts if id(part.holder) in spread or part.is_hollow}

    def after_backward(self, loss: float) -> None:
        gradients = tensors.gradients(contents_of(self._model).parts)
        self.captured.steps.append(CapturedStep(loss, pieces_of(gradients)))

    def before_update(self, norm: float | None) -> None:
        self.captured.steps[-1].norm = norm
        if self._clips:
            self.captured.steps[-1].clipped = pieces_of(
                tensors.gradients(contents_of(self._model).parts, CLIPPED)
            )

    def after_update(self) -> None:
        self.captured.steps[-1].after = self._state()


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from () if key in _BOOKKEEPING else _leaves(f"{name}[{key!r}]", item)
    elif isinstance(value, torch.Tensor) and value.ndim:
        yield name, f"a tensor with digest {digest(shard_of(value).values):016x}"
    else:
        yield name, tensors.plain_value(value)
