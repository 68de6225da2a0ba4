"""Tells a listener of module calls, backward passes, optimizer steps and loaders.

What is tapped stays so for the life of the process. The taps stand apart from the listener, because emulated
GPUs take whatever runs below an observer's frame for the observer's own work.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import cache, wraps
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from harness._torch import compat
from harness._torch.patches import training as patches

# `listener(event, *arguments)`. For an event that has an end, it may return what to call with the result.
listener: Callable[..., Any] | None = None
optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

_STEP = Optimizer.profile_hook_step(lambda: None).__code__
_MANAGED = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.nn.modules._functions",  # SyncBatchNorm
    "deepspeed.runtime.zero",
)


class _Thread(threading.local):
    """The outermost call of a module that is under way."""

    def __init__(self) -> None:
        self.open: list[torch.nn.Module] = []  # innermost last
        self.finished: set[int] = set()  # the modules that have returned
        self.dtypes: set[torch.dtype] = set()  # of their results


this_thread = _Thread()


class Loading(NamedTuple):
    dataset: Any
    sampler: Any  # of batches, if there is one
    workers: int


def loading_of(iterator: Any) -> Loading:
    return Loading(iterator._dataset, iterator._index_sampler, iterator._num_workers)


def _tell(*event: Any) -> Any:
    return listener(*event) if listener else None


@cache
def install() -> None:
    tell = compat.uncompiled(_tell)
    patches.MODULE_CALL.wrap(lambda real: _module_call(real, tell))
    patches.BACKWARD.wrap(lambda real: _backward(real, tell))
    patches.ADD_PARAM_GROUP.wrap(_add_param_group)
    register_optimizer_step_pre_hook(compat.uncompiled(_before_step))
    register_optimizer_step_post_hook(compat.uncompiled(_after_step))
    patches.NEXT_INDEX.wrap(lambda real: _reporting(real, "indices"))
    patches.NEXT_BATCH.wrap(lambda real: _reporting(real, "batch"))
    patches.RESET_LOADER.wrap(lambda real: _reporting(real, "reset"))
    for patch in patches.FETCHES:
        patch.wrap(_fetch)
    patches.SAMPLER.wrap(_sampler)


def untraced(function: Any) -> Any:
    """Everything shares its code, so it would soon pass dynamo's limit on recompiling."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def _module_call(real: Any, tell: Any) -> Any:
    leave = compat.uncompiled(lambda after, result: after(result))

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or listener is None:
            return real(module, *args, **kwargs)
        thread, after = this_thread, None
        if not thread.open:
            thread.finished, thread.dtypes = set(), set()
            after = tell("call", module, (args, kwargs))
        thread.open.append(module)
        try:
            result = real(module, *args, **kwargs)
        finally:
            thread.finished.add(id(thread.open.pop()))
        if isinstance(result, torch.Tensor):
            thread.dtypes.add(result.dtype)
        if after:
            leave(after, result)
        return result

    return untraced(call)


def _backward(real: Any, tell: Any) -> Any:
    def backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        after = tell("backward", roots, kwargs.get("accumulate_grad", True))
        try:
            return real(roots, *args, **kwargs)
        finally:
            if after:
                after(None)

    return untraced(backward)


def _add_param_group(real: Any) -> Any:
    @wraps(real)
    def add_param_group(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        optimizers.add(optimizer)

    return add_param_group


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if listener and not _is_nested() and not _is_capturing():
        optimizers.add(optimizer)
        listener("before_step", optimizer, any(map(callable, [*args[1:], kwargs.get("closure")])))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if listener and not _is_nested():
        listener("after_step", optimizer)


def _stack() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame := frame and frame.f_back:
        yield frame


def _is_nested() -> bool:
    """Whether this step is part of another's, as under ZeRO or in a subclass."""
    return sum(frame.f_code is _STEP for frame in _stack()) > 1


def _reporting(real: Any, event: str) -> Any:
    @wraps(real)
    def method(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(iterator, *args, **kwargs)
        _tell(event, iterator, result)
        return result

    return untraced(method)


def _fetch(real: Any) -> Any:
    @wraps(real)
    def fetch(fetcher: Any, indices: Any) -> Any:
        after = _tell("fetch", fetcher.dataset)
        batch = real(fetcher, indices)
        if after:
            after(batch)
        return batch

    return fetch


def _sampler(real: Any) -> Any:
    @wraps(real)
    def start(sampler: Any) -> Any:
        indices = real(sampler)
        by_loader = any(frame.f_globals is vars(dataloader) for frame in _stack())
        note = None if by_loader else _tell("sampler", sampler)
        return (index for index in indices if not note(index)) if note else indices

    return start


def is_managed_collective() -> bool:
    """Whether a wrapper makes the collective that is under way, and not the model's own code."""
    for frame in _stack():
        if frame.f_code is torch.nn.Module.__call__.__code__:
            break
        if frame.f_globals.get("__name__", "").startswith(_MANAGED):
            return True
    return False


def is_real_call() -> bool:
    return not (
        torch._C._current_graph_task_id() >= 0  # activation checkpointing repeats it
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.jit.is_tracing()
        or torch.compiler.is_compiling()
        or _is_capturing()
    )


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
