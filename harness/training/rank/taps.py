"""Where the observer hears of optimizers and loaders. What is tapped stays so for the life of the process."""

import sys
import weakref
from collections.abc import Iterator
from functools import cache, wraps
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, DistributedSampler

from harness._torch import compat
from harness.intercept import module_calls

optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

_STEP = Optimizer.profile_hook_step(lambda: None).__code__


def _observer() -> Any:
    return module_calls.listener


@cache
def install() -> None:
    module_calls.install()
    register_optimizer_step_pre_hook(compat.uncompiled(_before_step))
    register_optimizer_step_post_hook(compat.uncompiled(_after_step))
    add_group, load, sample = Optimizer.add_param_group, DataLoader.__iter__, DistributedSampler.__iter__

    @wraps(add_group)
    def add_param_group(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        add_group(optimizer, *args, **kwargs)
        optimizers.add(optimizer)

    @wraps(load)
    def start_loader(loader: DataLoader[Any]) -> Any:
        if observer := _observer():
            observer.feeds.loader_started()
        return load(loader)

    @wraps(sample)
    def start_sampler(sampler: DistributedSampler[Any]) -> Iterator[Any]:
        indices = sample(sampler)
        return observer.feeds.sampler_started(sampler, indices) if (observer := _observer()) else indices

    Optimizer.add_param_group = add_param_group  # type: ignore[method-assign,assignment]
    DataLoader.__iter__ = start_loader  # type: ignore[method-assign]
    DistributedSampler.__iter__ = start_sampler  # type: ignore[method-assign]


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (observer := _observer()) and not _is_nested():
        optimizers.add(optimizer)
        observer.before_step(optimizer, any(map(callable, [*args[1:], kwargs.get("closure")])))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if (observer := _observer()) and not _is_nested():
        observer.after_step(optimizer)


def _is_nested() -> bool:
    """Whether this step is part of another's, as under ZeRO or in a subclass."""
    frame: FrameType | None = sys._getframe()
    steps = 0
    while frame:
        steps, frame = steps + (frame.f_code is _STEP), frame.f_back
    return steps > 1
