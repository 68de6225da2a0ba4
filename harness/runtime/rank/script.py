"""On a rank: run a script or module as `python` would."""

import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def run_script(target: str, arguments: list[str], is_module: bool) -> None:
    # runpy's public functions would take `__main__` away again while the script's threads still run.
    main = sys.modules["__main__"] = ModuleType("__main__")
    sys.argv[:] = [target, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(target).resolve().parent))
    try:
        if is_module:
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        else:
            main.__file__ = file = str(Path(target).absolute())
            main.__loader__ = SourceFileLoader("__main__", file)
            exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))
    except SystemExit as exit_request:
        if exit_request.code not in (0, None):
            raise
