"""Changes a library when the program imports it. Importing it ourselves would slow every start."""

import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_changes: dict[str, list[Callable[[Any], None]]] = defaultdict(list)


def _change(module: ModuleType) -> None:
    for change in _changes[module.__name__]:
        change(module)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _changes else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                _change(module)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


class _HalfLoaded(ModuleSpec):
    """Of a module that is importing torch, and so us. importlib clears its flag when it has loaded."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and (module := sys.modules.get(self.name)):
            _change(module)


def after_import(name: str, change: Callable[[Any], None]) -> None:
    if not _changes:
        sys.meta_path.insert(0, _Finder())
    _changes[name].append(change)
    if module := sys.modules.get(name):
        if getattr(module.__spec__, "_initializing", False):
            module.__spec__.__class__ = _HalfLoaded
        else:
            change(module)
