"""Runs at the start of each Python process of a probe, ranks included.

It makes the package come from the revision under test, and records where it did come from, whether its
import finished, and which of the user's files were read. Ranks leave by `os._exit`, so every record is
written at once. The environment may lack mesh-harness, so this uses the standard library alone.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any


class Guard:
    """An import finder. A place on `sys.path` would lose to the working directory or to a conftest."""

    def __init__(self, events: str, packages: dict[str, str]) -> None:
        self._events = events
        self._packages = packages
        self._seen: set[str] = set()
        folders = [Path(os.__file__).parent, Path(events).parent, "/proc", "/sys", "/dev", *packages.values()]
        self._not_the_users = tuple(f"{folder}{os.sep}" for folder in folders)

    def record_bisect_event(self, event: str, **fields: object) -> None:
        line = json.dumps({"event": event, "pid": os.getpid(), **fields}) + "\n"
        with contextlib.suppress(OSError):  # a process that outlives its step has nowhere to write
            # One unbuffered append, so that the lines of several ranks never mix.
            descriptor = os.open(self._events, os.O_WRONLY | os.O_APPEND)
            os.write(descriptor, line.encode())
            os.close(descriptor)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self.check_loaded(self._packages)
        folder = self._packages.get(name.partition(".")[0])
        if folder is None:
            return None
        search = [folder] if path is None else [entry for entry in path if self._belongs(name, entry)]
        spec = PathFinder.find_spec(name, search)
        if spec is None:
            self._refuse_other_copies(name, path)
        elif spec.origin is None:
            # A namespace package would otherwise compute its path again, from sys.path.
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        elif isinstance(spec.loader, SourceFileLoader):
            spec.loader = _WatchedLoader(name, spec.origin, self)
        else:
            self.record_bisect_event("imported", module=name, file=spec.origin)
        return spec

    def _belongs(self, name: str, file: str) -> bool:
        folder = self._packages[name.partition(".")[0]]
        return os.path.realpath(file).startswith(folder + os.sep)

    def _refuse_other_copies(self, name: str, path: Sequence[str] | None) -> None:
        """An editable install would gladly supply a module that this revision does not have."""
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path)
                if spec and (
                    path is None or (spec.has_location and not self._belongs(name, str(spec.origin)))
                ):
                    raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)

    def check_loaded(self, names: Iterable[str]) -> None:
        """Catch a copy that came in around this finder, as by a .pth file or by its path."""
        for name in names:
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(file, str) and f"{name} {file}" not in self._seen:
                self._seen.add(f"{name} {file}")
                # A package may offer another one's module under its own name.
                is_alias = "." in name and sys.modules[name].__dict__.get("__name__") != name
                if not is_alias and not self._belongs(name, file):
                    self.record_bisect_event("foreign", module=name, file=file)

    def check_all_loaded(self) -> None:
        self.check_loaded([name for name in list(sys.modules) if name.partition(".")[0] in self._packages])

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(arguments[0], (str, os.PathLike)):
            return
        file = os.fsdecode(arguments[0])
        if file in self._seen or file.startswith(self._not_the_users) or "-packages" + os.sep in file:
            return
        self._seen.add(file)
        with contextlib.suppress(OSError):  # the working directory may be gone
            self.record_bisect_event("opened", file=str(Path(file).absolute()))


class _WatchedLoader(SourceFileLoader):
    """Tells a revision that cannot be imported from a test that fails, without importing twice."""

    def __init__(self, name: str, path: str, guard: Guard) -> None:
        super().__init__(name, path)
        self._record = guard.record_bisect_event

    def exec_module(self, module: ModuleType) -> None:
        __tracebackhide__ = True
        if "." not in self.name:
            self._record("importing", module=self.name)
        try:
            super().exec_module(module)
        except BaseException as error:
            self._record("import_failed", module=self.name, type=type(error).__name__, message=str(error))
            raise
        self._record("imported", module=self.name, file=self.path)


def _run_the_users_sitecustomize() -> None:
    here = Path(__file__).parent
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if Path(entry) != here])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "MESH_HARNESS_BISECT" in os.environ:
        _guard = Guard(**json.loads(os.environ["MESH_HARNESS_BISECT"]))
        _guard.check_all_loaded()
        sys.meta_path.insert(0, _guard)
        sys.addaudithook(_guard.audit)
        atexit.register(_guard.check_all_loaded)
    _run_the_users_sitecustomize()
