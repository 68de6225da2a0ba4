"""On a rank: run a script or module as `python` would."""

import gc
import runpy
import sys
from pathlib import Path


def run_script(target: str, arguments: list[str], is_module: bool) -> None:
    sys.argv[:] = [target, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(target).resolve().parent))
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit as exit_request:
        if exit_request.code not in (0, None):
            raise
    gc.collect()  # closes, and so flushes, the files that the script left open
