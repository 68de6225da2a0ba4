"""Lets a listener stand around every call of an `nn.Module`.

torch's global hooks see no keyword arguments, and make `torch.compile` warn. This file is apart from the
audit because emulated GPUs take whatever runs below an observer's frame for the observer's own work.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch
from torch._dynamo.eval_frame import skip_code

from harness._torch import compat


class Listener(Protocol):
    def entered(self, module: torch.nn.Module, inputs: Any) -> Callable[[Any], None] | None:
        """An outermost call begins. What this returns is given the call's result."""


class _Thread(threading.local):
    inside = False


listener: Listener | None = None
this_thread = _Thread()
dtypes: set[torch.dtype] = set()  # of the modules' results


@cache
def install() -> None:
    real = torch.nn.Module.__call__
    enter = compat.uncompiled(lambda module, inputs: listener and listener.entered(module, inputs))
    leave = compat.uncompiled(lambda after, result: after(result))

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or listener is None:
            return real(module, *args, **kwargs)
        was_inside, this_thread.inside = this_thread.inside, True
        try:
            after = None if was_inside else enter(module, (args, kwargs))
            result = real(module, *args, **kwargs)
        finally:
            this_thread.inside = was_inside
        if isinstance(result, torch.Tensor):
            dtypes.add(result.dtype)
        if after:
            leave(after, result)
        return result

    skip_code(call.__code__)  # all modules share it, so it would soon pass the limit on recompiling
    torch.nn.Module.__call__ = call  # type: ignore[method-assign]
