"""Runs at the start of each Python process of a command, and waits for it to import torch.

That Python may be another than ours, and lack what we need. So this uses the standard library alone, and
little of that, as a process that never imports torch must not pay.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = __file__.rpartition(os.sep)[0]
_ABOVE_HARNESS = _HERE.rsplit(os.sep, 4)[0]


class _AfterTorch:
    """An import finder that finds torch where it would have been found anyway."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        place = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        try:
            spec = find_spec(name)
        finally:  # libraries look for torch long before they import it
            sys.meta_path.insert(place, self)
        if spec is None or spec.loader is None:
            _refuse("it has no torch")
            return spec
        loader: Any = spec.loader
        run = loader.exec_module

        def exec_module(module: object) -> None:
            del loader.exec_module
            run(module)
            sys.meta_path.remove(self)
            _join()

        loader.exec_module = exec_module
        return spec


def _join() -> None:
    try:
        if "harness" not in sys.modules:
            theirs, ours = find_spec("harness"), PathFinder.find_spec("harness", [_ABOVE_HARNESS])
            assert ours and ours.loader
            if theirs and theirs.origin and not PathFinder.find_spec("_torch", [theirs.origin[:-12]]):
                raise ImportError(f"{theirs.origin} has the name of our package")
            sys.modules["harness"] = module_from_spec(ours)
            ours.loader.exec_module(sys.modules["harness"])
        from harness.runtime.command import member

        member.start()
    except Exception as error:
        _refuse(f"it cannot load mesh-harness ({type(error).__name__}: {error})")


def _refuse(why: str) -> None:
    from pathlib import Path

    folder = Path(os.environ["MESH_HARNESS_EXEC"])
    if folder.exists():
        (folder / f"refused-{os.getpid()}").write_text(f"{sys.executable}: {why}", "utf-8", "replace")


def _hand_over() -> None:
    """To the sitecustomize that Python would have run."""
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if (spec := PathFinder.find_spec("sitecustomize")) and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get("MESH_HARNESS_EXEC"):
        sys.meta_path.insert(0, _AfterTorch())
        if "--standalone" in getattr(sys, "orig_argv", ()):  # such a torchrun would wait for other nodes
            os.environ.pop("PET_NNODES", None)
    _hand_over()
