"""The same model in one process, and how far rounding alone can move its results.

Each step starts from the mesh's own weights, and each update uses the mesh's own gradients. Rounding
therefore never builds up from step to step, and the tolerances can stay near the precision itself.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from harness.checks.capture import (
    OPTIMIZER_STATE,
    gradients_of,
    model_tensors,
    optimizer_tensors,
)
from harness.checks.drive import build, on_device
from harness.checks.pieces import Array, Key, as_array
from harness.checks.structure import plain_name
from harness.mesh import device
from harness.subjects import Workload
from harness.subjects.loop import part_of

LOSS = Key("loss", "")
# If the mesh's error is one more sample of the noise, it passes MARGIN times the largest of SAMPLES
# about once in 4,000 for a scalar. The floor below, and a tensor's many elements, make it far rarer.
SAMPLES, MARGIN = 8, 4
_FINEST = 2.0**-20  # 8 float32 roundings, for sums taken in another order


class Expected(NamedTuple):
    values: Array
    tolerance: float


def size_of(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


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
        self._parameters = {plain_name(name): value for name, value in self._model.named_parameters()}

    def resume(self, state: Mapping[Key, Array]) -> None:
        """Take on the optimizer state that a run was loaded with."""
        for key, values in state.items():
            if key.kind.startswith(OPTIMIZER_STATE):
                parameter, value = self._parameters[key.name], torch.tensor(values)
                entry = key.kind.removeprefix(OPTIMIZER_STATE)
                self._optimizer.state[parameter][entry] = value if entry == "step" else value.to(parameter)

    def backward(self, state: Mapping[Key, Array], batch: Any, parts: int = 1) -> dict[Key, Array]:
        """The loss, the gradients and the buffers after one batch, taken in `parts` equal slices."""
        self._load(state)
        return self._run(batch, parts)

    def expect_backward(self, state: Mapping[Key, Array], batch: Any) -> dict[Key, Expected]:
        """`backward`, with the scatter that its results show when every weight is off by one rounding."""
        exact = self.backward(state, batch)
        if not all(np.isfinite(values).all() for key, values in exact.items() if key.kind != "buffer"):
            raise ValueError(
                "The loss or a gradient is not finite in one process, so nothing can be compared."
            )
        precision = self._workload.precision
        unit = max(rounding(precision or value.dtype) for value in self._parameters.values())
        noise = dict.fromkeys(exact, 0.0)
        generator = torch.Generator().manual_seed(0)
        for _ in range(SAMPLES):
            self._load(state)
            with self._jittered(unit, generator):
                sample = self._run(batch, 1)
            for key in exact.keys() & sample.keys():
                noise[key] = max(noise[key], size_of(distance(sample[key], exact[key])))
        expected = {
            key: Expected(values, MARGIN * noise[key] + unit * size_of(values) * (values.dtype.kind in "fc"))
            for key, values in exact.items()
        }
        gradients = [value for key, value in expected.items() if key.kind == "gradient"]
        if not any(value.tolerance < size_of(value.values) / 2 for value in gradients):
            raise ValueError(
                "No gradient stands out from the rounding noise in one process, so a fault could not show. "
                "Use batches on which the model has something to learn, or a finer precision."
            )
        return expected

    def expect_clipping(self, gradients: Mapping[Key, Array]) -> tuple[Expected, dict[Key, Expected]]:
        self._set_gradients(gradients)
        assert self._workload.max_grad_norm is not None
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._workload.max_grad_norm)
        clipped = gradients_of(self._model, "clipped gradient")
        return within_rounding(norm), {key: within_rounding(value) for key, value in clipped.items()}

    def expect_update(
        self, state: Mapping[Key, Array], gradients: Mapping[Key, Array]
    ) -> dict[Key, Expected]:
        """The weights and the optimizer's state after a step with these gradients."""
        self._load(state)
        self._set_gradients(gradients)
        self._optimizer.step()
        weights = {key: value for key, value in model_tensors(self._model).items() if key.kind == "weight"}
        return {
            key: within_rounding(value, size_of(state[key]) if key in state else 0)
            for key, value in (weights | optimizer_tensors(self._model, self._optimizer)).items()
        }

    def _run(self, batch: Any, parts: int) -> dict[Key, Array]:
        self._model.zero_grad()
        before, total = _random_state(), 0.0
        for index in range(parts):
            loss = self._workload.loss(self._model, on_device(part_of(batch, index, parts)))
            (loss / parts).backward()
            total += loss.item() / parts
        if before != _random_state():
            raise ValueError(
                "The model draws random numbers, so no mesh can match one process. Set its dropout to 0."
            )
        buffers = {key: value for key, value in model_tensors(self._model).items() if key.kind == "buffer"}
        found = gradients_of(self._model, "gradient") | buffers
        return {LOSS: np.array(total)} | {key: as_array(value) for key, value in found.items()}

    def _load(self, state: Mapping[Key, Array]) -> None:
        for key, tensor in model_tensors(self._model).items():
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


def distance(found: Array, expected: Array) -> Array:
    """Elementwise. Equal infinities are no distance apart, and a NaN is infinitely far from everything."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(found.astype(np.result_type(found, np.float64)) - expected)
    return np.where(found == expected, 0.0, np.where(np.isnan(gap), np.inf, gap))


def _random_state() -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device().type == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]


def _materialise(model: torch.nn.Module) -> None:
    """Like `to_empty`, but tied weights stay tied. The values come from the mesh."""
    for tensor in model_tensors(model).values():
        real = torch.zeros_like(tensor, device=device()) if tensor.is_meta else tensor.detach().to(device())
        if tensor.device != real.device:
            is_weight = isinstance(tensor, torch.nn.Parameter)
            torch.utils.swap_tensors(
                tensor, torch.nn.Parameter(real, tensor.requires_grad) if is_weight else real
            )
