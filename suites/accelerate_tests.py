"""Hugging Face Accelerate's multi-GPU tests, unchanged, under `mesh-harness exec`.

    python suites/accelerate_tests.py CHECKOUT_OF_ACCELERATE [PYTEST_ARGS...]

This Python needs Accelerate's own test requirements.
"""

import os
import subprocess
import sys
from pathlib import Path

FILES = "tests/test_multidevice.py", "tests/test_grad_sync.py"


def main(checkout, *arguments):
    source = os.pathsep.join(filter(None, [str(Path(checkout, "src").resolve()), os.getenv("PYTHONPATH")]))
    pytest = sys.executable, "-m", "pytest", "-rfEs", *(arguments or FILES)
    command = sys.executable, "-m", "harness", "exec", "--gpus=2", "--", *pytest
    return subprocess.run(command, cwd=checkout, env=os.environ | {"PYTHONPATH": source}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
