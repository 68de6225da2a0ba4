"""Lets a rank import the caller's modules as the caller has them.

A test module may be on no import path (`--import-mode=importlib`), and pytest has rewritten its
assertions. So the caller says where each of its own modules is, and sends the rewritten code.
"""

import ast
import functools
import marshal
import sys
from collections.abc import Collection
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from harness._util.frames import Origin, origin
from harness.runtime.messages import Source

_survey: tuple[int, list[str]] = (0, [])


def describe(mentioned: Collection[str]) -> dict[str, Source]:
    """The caller's own modules. Those `mentioned` by the function to be run keep pytest's assertions."""
    global _survey
    if _survey[0] != len(sys.modules):
        _survey = (
            len(sys.modules),
            [name for name, module in list(sys.modules.items()) if _is_own(name, module)],
        )
    sources = {}
    for name in {*_survey[1], *mentioned}:
        module = sys.modules.get(name)
        if module is not None and _is_own(name, module):
            sources[name] = _source(module, name in mentioned)
            while (name := name.rpartition(".")[0]) and name not in sources:
                sources[name] = _source(sys.modules.get(name, ModuleType(name)), False, is_package=True)
    return sources


def _file(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # getattr would wake a lazy module
    return file if isinstance(file, str) and file.endswith(".py") else None


def _is_own(name: str, module: object) -> bool:
    file = _file(module) if isinstance(module, ModuleType) else None
    return bool(file and name not in ("__main__", "__mp_main__") and origin(file) is Origin.USER)


def _source(module: ModuleType, mentioned: bool, is_package: bool = False) -> Source:
    file, path = _file(module), vars(module).get("__path__", [] if is_package else None)
    rewritten = file and mentioned and "@pytest_ar" in vars(module) and Path(file).exists()
    code = _with_pytest_assertions(file, Path(file).stat().st_mtime_ns) if file and rewritten else None
    return Source(file, None if path is None else list(path), code)


@functools.lru_cache(maxsize=64)
def _with_pytest_assertions(file: str, version: int) -> bytes:
    from _pytest.assertion.rewrite import rewrite_asserts

    text = Path(file).read_bytes()
    tree = ast.parse(text, file)
    rewrite_asserts(tree, text, file)
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True))


def adopt(sources: dict[str, Source]) -> None:
    """On a rank: find those modules there."""
    sys.meta_path.insert(0, _Finder(sources))


class _Finder:
    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        source = self._sources.get(name)
        if source is None or (source.file and not Path(source.file).exists()):
            return None
        if source.file is None:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = source.package_path
            return spec
        loader = _Loader(name, source.file)
        loader.code = source.code
        return spec_from_file_location(
            name, source.file, loader=loader, submodule_search_locations=source.package_path
        )


class _Loader(SourceFileLoader):
    code: bytes | None = None

    def get_code(self, fullname: str) -> CodeType | None:
        return marshal.loads(self.code) if self.code else super().get_code(fullname)
