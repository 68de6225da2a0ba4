"""Runs a script with Composer patched: `composer -m harness.composer train.py config.yaml`."""

import runpy
import sys
from pathlib import Path

from harness.composer import patch

_USAGE = "usage: python -m harness.composer SCRIPT [ARGS...]\nPatches Composer, then runs the script."


def main() -> int:
    script = sys.argv[1] if len(sys.argv) > 1 else ""
    if script in ("-h", "--help"):
        print(_USAGE)
        return 0
    if not Path(script).is_file():
        print(f"There is no script {script!r}.\n{_USAGE}" if script else _USAGE, file=sys.stderr)
        return 2
    del sys.argv[0]
    sys.path[0] = str(Path(script).resolve().parent)  # as `python SCRIPT` has it
    try:
        patch()
    except (ImportError, RuntimeError) as error:
        print(error, file=sys.stderr)
        return 3
    runpy.run_path(script, run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main())
