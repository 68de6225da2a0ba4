"""Could a thread ever make a call? Answered from what its stack can reach.

A sleeping logger and a timer that will call all_reduce look the same from outside. They differ in
what their code names and their variables hold. Whatever is not understood may make calls.
"""

import builtins
import dis
import functools
import gc
import io
import logging
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from harness._util.frames import Origin, Role, origin, roles_of

_MOST_OBJECTS = 20_000
_OPAQUE = (str, bytes, int, float, type(None), torch.dtype, torch.device)
_QUIET_PACKAGES = {"numpy", "psutil", "rich", "tqdm"}
_QUIET_TORCH = ("torch.cuda", "torch.accelerator", "torch.cpu")
_QUIET_TORCH_FUNCTIONS = {"get_rank", "get_world_size", "get_backend", "is_initialized", "is_available"}
_REACHES_ANYTHING = {"backward", "grad", "eval", "exec", "getattr", "globals", "vars", "__dict__"}
_REACHES_ANYTHING |= {"import_module", "__import__", "modules", "attrgetter", "methodcaller"}
_CALLED_BY_LIBRARIES = {"run", "write", "flush", "read", "close", "emit", "handle", "filter", "format"}
_THREAD_BOOKKEEPING = {"_stderr", "_invoke_excepthook", "_context"}


class _Unknown(Exception):
    """The search met torch, or code that it cannot see through."""


def may_call(innermost: FrameType) -> bool:
    try:
        _Search().run(innermost)
    except Exception:  # includes a container that its own thread changed under us
        return True
    return False


class _Search:
    def __init__(self) -> None:
        self._names: set[str] = set()  # every global and attribute that the user's reachable code mentions
        self._member_names = set(_CALLED_BY_LIBRARIES)  # what a library may ask of the user's objects
        # Of these, only those names are reachable.
        self._modules: list[Mapping[str, Any]] = []
        self._namespaces: list[Mapping[str, Any]] = []
        self._seen: dict[int, object] = {}
        self._queue: list[object] = []

    def run(self, frame: FrameType | None) -> None:
        while frame is not None:
            self._read(frame.f_code, frame.f_globals)
            self._add(list(frame.f_locals.values()))
            frame = frame.f_back
        while True:  # new code brings new names, which reach further into the namespaces
            for spaces, names in (
                (self._modules, self._names),
                (self._namespaces, self._names | self._member_names),
            ):
                self._add([space[name] for space in spaces for name in names & space.keys()])
            if not self._queue:
                return
            while self._queue:
                self._add(self._parts(self._queue.pop()))

    def _add(self, values: Iterable[object]) -> None:
        for value in values:
            if not isinstance(value, _OPAQUE) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._queue.append(value)
        if len(self._seen) > _MOST_OBJECTS:
            raise _Unknown

    def _read(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if origin(code.co_filename) is not Origin.USER:
            module = namespace.get("__name__", "")
            if Role.SILENT in roles_of(code.co_filename):
                return
            if _is_quiet(module) or (_package(module) == "torch" and code.co_name in _QUIET_TORCH_FUNCTIONS):
                return
            raise _Unknown
        names = _names_in(code)
        steps = [step for inner in _codes_in(code) for step in dis.get_instructions(inner)]
        imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
        if names & _REACHES_ANYTHING or not all(map(_is_quiet, imports)):
            raise _Unknown
        self._names |= names
        self._add([namespace.get(name, vars(builtins).get(name)) for name in names])

    def _parts(self, value: Any) -> Iterable[object]:
        if type(value) in weakref.ProxyTypes or (
            hasattr(type(value), "send") and hasattr(type(value), "throw")
        ):
            raise _Unknown  # a proxy, a generator or a coroutine
        if isinstance(value, ModuleType):
            if not _is_quiet(value.__name__):
                self._modules.append(vars(value))
            return [logging.root] if value is logging else ()
        if isinstance(value, FunctionType):
            self._read(value.__code__, value.__globals__)
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [*cells, value.__defaults__, value.__kwdefaults__]
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, BuiltinFunctionType):
            if "distributed" in (value.__module__ or ""):
                raise _Unknown
            return [] if isinstance(value.__self__, ModuleType) else [value.__self__]
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, name, None) for name in ("__func__", "fget", "fset")]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, type):
            return [*self._parts_of_class(value), *(vars(kind).get("__init__") for kind in value.__mro__)]
        return () if type(value) is torch.Tensor else self._parts_of_instance(value)

    def _parts_of_class(self, kind: type) -> list[object]:
        """The methods that Python calls unnamed. The others are reached if some code names them."""
        special = []
        for base in kind.__mro__:
            if _is_users(base):
                self._namespaces.append(vars(base))
                methods = {name: part for name, part in vars(base).items() if callable(part)}
                special += [part for name, part in methods.items() if name[:2] == "__" and name != "__init__"]
            elif not _is_quiet(base.__module__):
                raise _Unknown
            elif _is_users(kind):  # the library's half of the class names things too
                functions = [part for part in vars(base).values() if isinstance(part, FunctionType)]
                self._member_names.update(
                    *(_names_in(method.__code__) - _THREAD_BOOKKEEPING for method in functions)
                )
        return special

    def _parts_of_instance(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if isinstance(value, logging.Logger):
            return [value.parent, *value.handlers]
        if isinstance(value, io.IOBase | logging.Handler | threading.Condition) and not _is_users(kind):
            return ()
        parts = self._parts_of_class(kind)
        if isinstance(value, dict):
            parts += [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset | deque):
            parts += value
        elif _package(kind.__module__) in _QUIET_PACKAGES:
            return ()
        elif not hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            parts += [part for part in gc.get_referents(value) if part is not kind]
        attributes = getattr(value, "__dict__", {})
        if _is_users(kind):
            self._namespaces.append(attributes)
            return parts
        skipped = _THREAD_BOOKKEEPING if isinstance(value, threading.Thread) else ()
        return parts + [part for name, part in attributes.items() if name not in skipped]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _origin_of(module: str) -> Origin | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return origin(file) if file else None


def _is_users(kind: type) -> bool:
    return kind.__module__ == "__main__" or _origin_of(kind.__module__) is Origin.USER


def _is_quiet(module: str) -> bool:
    """Whether this module's own code never makes a call. What it is handed is searched apart."""
    package = _package(module)
    if package in sys.stdlib_module_names or package in _QUIET_PACKAGES or module.startswith(_QUIET_TORCH):
        return _origin_of(module) is not Origin.USER
    return _origin_of(package) is Origin.LIBRARY and not _uses_torch(package)


@functools.cache
def _uses_torch(package: str) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if _package(name) == package]
    values = [value for module in modules for value in list(getattr(module, "__dict__", {}).values())]
    homes = [value.__name__ for value in values if type(value) is ModuleType]
    homes += [value.__module__ for value in values if type(value) in (FunctionType, type)]
    return "torch" in map(_package, homes)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _names_in(code: CodeType) -> set[str]:
    return {name for inner in _codes_in(code) for name in inner.co_names}
