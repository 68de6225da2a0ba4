"""The same model in one process, and how far rounding alone can move its results.

Each step starts from the mesh's own weights, and each update uses the mesh's own gradients. Rounding
therefore never builds up from step to step, and the tolerances can stay near the precision itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from harness._torch.training_wrappers import tree_map_only
from harness.mesh.build import device
from harness.training.checks.drive import build, on_device
from harness.training.checks.loop import part_of
from harness.training.checks.subject import Workload
from harness.training.compare.factors import common_factor
from harness.training.compare.measure import distance, size_of
from harness.training.compare.rounding import factor_allowed
from harness.training.keys import BUFFER, CLIPPED, GRADIENT, LOSS, NORM, STATE, WEIGHT, Key
from harness.training.pieces import Array
from harness.training.rank import tensors
from harness.training.rank.parts import contents_of
from harness.training.rank.randomness import rng_states, set_rng_states
from harness.training.rank.shards import as_array
from harness.training.update import Update

FACTOR = Key("factor on all gradients", "")
# If the mesh's error is one more sample of the noise, it passes MARGIN times the largest of SAMPLES
# about once in 4,000 for a scalar. The floor below, and a tensor's many elements, make it far rarer.
SAMPLES, MARGIN = 8, 4
_FINEST = 2.0**-20  # 8 float32 roundings, for sums taken in another order


class Expected(NamedTuple):
    values: Array
    tolerance: float


def rounding(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, _FINEST) if dtype.is_floating_point or dtype.is_complex else 0.0


def within_rounding(tensor: torch.Tensor, scale: float = 0.0) -> Expected:
    values = as_array(tensor)
    return Expected(values, MARGIN * rounding(tensor.dtype) * max(size_of(values), scale))


class OneProcess:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._model = build(workload)
        _materialise(self._model)
        self._optimizer = workload.optimizer(self._model)
        self._scheduler = workload.scheduler and workload.scheduler(self._optimizer)
        self._parts = contents_of(self._model).parts
        self._parameters = {part.name: part.holder for part in self._parts}

    def resume(self, state: Mapping[Key, Array], steps_done: int) -> None:
        """Take on the optimizer state that a run was loaded with, and its place in the schedule."""
        for _ in range(steps_done if self._scheduler else 0):
            self._step()  # with no gradients, it moves nothing
        for key, values in state.items():
            if key.kind.startswith(STATE):
                parameter, value = self._parameters[key.name], torch.tensor(values)
                entry = key.kind.removeprefix(STATE)
                self._optimizer.state[parameter][entry] = value if entry == "step" else value.to(parameter)

    def draws(self, state: Mapping[Key, Array], batch: Any) -> bool:
        """Whether a step takes random numbers."""
        before = rng_states()
        self.backward(state, batch)
        return rng_states() != before

    def backward(self, state: Mapping[Key, Array], batch: Any, parts: int = 1) -> dict[Key, Array]:
        """The loss, the gradients and the buffers after one batch, taken in `parts` equal slices."""
        self._load(state)
        return self._run(batch, parts)

    def expect_backward(self, before: Update, batch: Any, ranks: Sequence[int]) -> dict[Key, Expected]:
        """`backward`, with the scatter that its results show when every weight is off by one rounding.

        With `ranks`, each of them has a slice, and takes it with its own buffers and RNG state.
        """
        parts, state = len(ranks) * self._workload.microbatches or 1, before.tensors
        own = [
            ({key: before.on(rank, key) for key in before.of(BUFFER)}, before.facts[rank]["rng"])
            for rank in ranks
        ]
        self._load(state)
        exact = self._run(batch, parts, own)
        if not all(np.isfinite(values).all() for key, values in exact.items() if key.kind != BUFFER):
            raise ValueError(
                "The loss or a gradient is not finite in one process, so nothing can be compared."
            )
        precision = self._workload.precision
        unit = max(rounding(precision or value.dtype) for value in self._parameters.values())
        noise, scatter = dict.fromkeys(exact, 0.0), 0.0
        gradients = {key: values for key, values in exact.items() if key.kind == GRADIENT}
        generator = torch.Generator().manual_seed(0)
        for _ in range(SAMPLES):
            self._load(state)
            with self._jittered(unit, generator):
                sample = self._run(batch, parts, own)
            for key in exact.keys() & sample.keys():
                noise[key] = max(noise[key], size_of(distance(sample[key], exact[key])))
            if common := common_factor(sample, gradients):
                scatter = max(scatter, abs(common.ratio - 1))
        expected = {FACTOR: Expected(np.array(1.0), max(factor_allowed(unit), MARGIN * scatter))}
        for key, values in exact.items():
            floor = unit * size_of(values) if values.dtype.kind in "fc" else 0
            expected[key] = Expected(values, MARGIN * noise[key] + floor)
        if not any(expected[key].tolerance < size_of(values) / 2 for key, values in gradients.items()):
            raise ValueError(
                "No gradient stands out from the rounding noise in one process, so a fault could not show. "
                "Use batches on which the model has something to learn, or a finer precision."
            )
        return expected

    def expect_clipping(self, gradients: Mapping[Key, Array]) -> dict[Key, Expected]:
        self._set_gradients(gradients)
        assert self._workload.max_grad_norm is not None
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._workload.max_grad_norm)
        clipped = tensors.gradients(self._parts, CLIPPED)
        return {NORM: within_rounding(norm)} | {
            key: within_rounding(value.values) for key, value in clipped.items()
        }

    def expect_update(
        self, state: Mapping[Key, Array], gradients: Mapping[Key, Array]
    ) -> dict[Key, Expected]:
        """The weights and the optimizer's state after a step with these gradients."""
        self._load(state)
        self._set_gradients(gradients)
        self._step()
        found = tensors.weights(self._parts) | tensors.optimizer_state(self._parts, self._optimizer)
        return {
            key: within_rounding(shard.values, size_of(state[key]) if key in state else 0)
            for key, shard in found.items()
        }

    def _step(self) -> None:
        self._optimizer.step()
        if self._scheduler:
            self._scheduler.step()

    def _run(self, batch: Any, parts: int, own: Sequence[tuple[Any, Any]] = ()) -> dict[Key, Array]:
        """`own` has the buffers and the RNG states for each rank's slice."""
        self._model.zero_grad()
        total = 0.0
        for index in range(parts):
            if own and not index % self._workload.microbatches:
                buffers, rng = own[index // self._workload.microbatches]
                self._load(buffers)
                set_rng_states(rng)
            loss = self._workload.loss(self._model, on_device(part_of(batch, index, parts)))
            (loss / parts).backward()
            total += loss.item() / parts
        found = {key: shard.values for key, shard in tensors.gradients(self._parts).items()}
        found |= {key: value for key, value in _model_tensors(self._model).items() if key.kind == BUFFER}
        return {LOSS: np.array(total)} | {key: as_array(value) for key, value in found.items()}

    def _load(self, state: Mapping[Key, Array]) -> None:
        for key, tensor in _model_tensors(self._model).items():
            if key in state:
                tensor.data = torch.tensor(state[key]).to(tensor)

    def _set_gradients(self, gradients: Mapping[Key, Array]) -> None:
        self._model.zero_grad()
        for key, values in gradients.items():
            self._parameters[key.name].grad = torch.tensor(values).to(self._parameters[key.name])

    @contextmanager
    def _jittered(self, unit: float, generator: torch.Generator) -> Iterator[None]:
        """Weights that are off by a rounding, and cast with the inputs as FSDP's mixed precision does."""

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return (
                tensor.to(self._workload.precision or tensor.dtype) if tensor.is_floating_point() else tensor
            )

        self._model.zero_grad()
        originals = {value: value.data for value in self._parameters.values() if value.is_floating_point()}
        for parameter, data in originals.items():
            jitter = (torch.rand(data.shape, generator=generator) - 0.5).to(data.device) * unit
            parameter.data = cast((data + data * jitter).to(data.dtype))
        hook = self._model.register_forward_pre_hook(
            lambda _, args, kwargs: tree_map_only(torch.Tensor, cast, (args, kwargs)), with_kwargs=True
        )
        try:
            yield
        finally:
            hook.remove()
            self._model.zero_grad()
            for parameter, data in originals.items():
                parameter.data = data


def _model_tensors(model: torch.nn.Module) -> dict[Key, torch.Tensor]:
    layout = contents_of(model)
    weights = {Key(WEIGHT, part.name): part.holder for part in layout.parts}
    return weights | {Key(BUFFER, name): buffer for name, buffer in layout.buffers.items()}


def _materialise(model: torch.nn.Module) -> None:
    """Like `to_empty`, but tied weights stay tied. The values come from the mesh."""
    for tensor in _model_tensors(model).values():
        real = torch.zeros_like(tensor, device=device()) if tensor.is_meta else tensor.detach().to(device())
        if tensor.device != real.device:
            is_weight = isinstance(tensor, torch.nn.Parameter)
            torch.utils.swap_tensors(
                tensor, torch.nn.Parameter(real, tensor.requires_grad) if is_weight else real
            )
