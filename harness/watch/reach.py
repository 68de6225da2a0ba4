"""Could a thread ever make a collective call? Answered from what its stack can reach.

A sleeping logger and a timer that will call all_reduce look the same from outside. They differ in
what their code names and their variables hold. Whatever is not understood counts as a yes.
"""

import dis
import functools
import gc
import io
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from harness.watch.frames import Origin, origin

_MOST_OBJECTS = 20_000
_QUIET_PACKAGES = {"numpy", "psutil", "rich", "tqdm"}
_OPAQUE = (
    str,
    bytes,
    int,
    float,
    type(None),
    io.IOBase,
    logging.Logger,
    logging.Handler,
    torch.dtype,
    torch.device,
)
_REACHES_ANYTHING = {
    "backward",
    "grad",
    "distributed",
    "ops",
    "eval",
    "exec",
    "getattr",
    "globals",
    "import_module",
}
_THREAD_BOOKKEEPING = {"_stderr", "_invoke_excepthook", "_context"}


class _Unknown(Exception):
    """The search met torch, or code that it cannot see through."""


def may_make_calls(innermost: FrameType) -> bool:
    try:
        _Search().run(innermost)
    except Exception:  # includes a container that its own thread changed under us
        return True
    return False


class _Search:
    def __init__(self) -> None:
        self._names: set[str] = set()  # every global and attribute that reachable code mentions
        self._namespaces: list[dict[str, Any]] = []  # of reachable modules
        self._seen: dict[int, object] = {}
        self._queue: list[object] = []

    def run(self, frame: FrameType | None) -> None:
        while frame is not None:
            self._read(frame.f_code, frame.f_globals)
            self._add(list(frame.f_locals.values()))
            frame = frame.f_back
        while self._queue:  # new code brings new names, which reach further into the modules
            while self._queue:
                self._add(self._parts(self._queue.pop()))
            for namespace in self._namespaces:
                self._add([namespace[name] for name in self._names if name in namespace])

    def _add(self, values: Iterable[object]) -> None:
        for value in values:
            if not isinstance(value, _OPAQUE) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._queue.append(value)
        if len(self._seen) > _MOST_OBJECTS:
            raise _Unknown

    def _read(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if _is_quiet(namespace.get("__name__")) and origin(code.co_filename) is not Origin.USER:
            return
        codes = list(_codes_in(code))
        names = {name for inner in codes for name in inner.co_names}
        if origin(code.co_filename) is not Origin.USER:
            raise _Unknown
        if names & _REACHES_ANYTHING or any(map(_imports_the_unknown, codes)):
            raise _Unknown
        self._names |= names
        self._add([namespace[name] for name in names if name in namespace])

    def _parts(self, value: Any) -> Iterable[object]:
        if isinstance(value, ModuleType):
            if value.__name__.startswith("torch.distributed"):
                raise _Unknown
            if not _is_quiet(value.__name__):
                self._namespaces.append(vars(value))
            return ()
        if isinstance(value, FunctionType):
            self._read(value.__code__, value.__globals__)
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [*cells, value.__defaults__, value.__kwdefaults__]
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, BuiltinFunctionType):
            return [] if isinstance(value.__self__, ModuleType) else [value.__self__]
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, name, None) for name in ("__func__", "fget", "fset")]
        if isinstance(value, type):
            return _parts_of_class(value)
        if type(value) is torch.Tensor:
            return ()
        return _parts_of_instance(value)


def _parts_of_class(kind: type) -> Iterable[object]:
    if _is_quiet(kind.__module__):
        return ()
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if kind.__module__ != "__main__" and (file is None or origin(file) is not Origin.USER):
        raise _Unknown
    return [*vars(kind).values(), *kind.__bases__]


def _parts_of_instance(value: Any) -> Iterable[object]:
    if hasattr(type(value), "gi_frame") or hasattr(type(value), "cr_frame"):  # a generator or coroutine
        raise _Unknown
    parts: list[object] = [type(value)]
    if isinstance(value, dict):
        parts += [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        parts += value
    elif _package(type(value).__module__) in _QUIET_PACKAGES:
        return ()
    elif not hasattr(value, "__dict__") or hasattr(value, "__slots__"):
        parts += gc.get_referents(value)
    skipped = _THREAD_BOOKKEEPING if isinstance(value, threading.Thread) else ()
    return parts + [part for name, part in getattr(value, "__dict__", {}).items() if name not in skipped]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_quiet(module: str | None) -> bool:
    return _package(module) in sys.stdlib_module_names or _package(module) in _QUIET_PACKAGES


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _imports_the_unknown(code: CodeType) -> bool:
    return any(
        step.opname == "IMPORT_NAME" and not _is_quiet(step.argval) for step in dis.get_instructions(code)
    )
