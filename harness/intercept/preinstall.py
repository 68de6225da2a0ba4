"""Imported by a fork server whose ranks will be watched, so that none of them pays for the set-up."""

import sys

from harness._util import frames
from harness.intercept import tap

tap.install()
for _name, _module in list(sys.modules.items()):
    if _name.startswith(
        ("torch.distributed", "torch.nn", "torch.autograd", "torch.utils", "harness", "_pytest", "pluggy")
    ) and (_file := vars(_module).get("__file__")):
        frames.origin(_file)  # fills its cache
