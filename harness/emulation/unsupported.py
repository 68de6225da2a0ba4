"""What cannot be emulated: it gets an error that names the line, or runs another way and says so."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

import torch

from harness.emulation import runtime

_TRITON = "triton.runtime.jit"


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"{what} cannot run on an emulated GPU, at {runtime.current_line()}.")


def refusing(what: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse(what)


@functools.cache
def _say_that_nothing_is_compiled() -> None:
    runtime.listener.remark("torch.compile traces on emulated GPUs, but runs what it traces eagerly.")


def _run_eagerly(wrapper: object, graph: Any, *args: Any, **kwargs: Any) -> Any:
    _say_that_nothing_is_compiled()
    return graph.forward


def _stop_triton(jit: Any) -> None:
    jit.KernelInterface.__getitem__ = lambda kernel, grid: refusing("A Triton kernel")


class _TritonFinder:
    """Importing Triton just to stop it would slow every start."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _TRITON else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_stop(module: ModuleType) -> None:
                execute(module)
                _stop_triton(module)

            spec.loader.exec_module = execute_and_stop  # type: ignore[method-assign]
        return spec


def install() -> None:
    torch._TorchCompileInductorWrapper.__call__ = _run_eagerly  # type: ignore[method-assign,assignment]
    if _TRITON in sys.modules:
        _stop_triton(sys.modules[_TRITON])
    sys.meta_path.insert(0, _TritonFinder())
