"""Every wait of the harness, in seconds, with its reason. A slow machine raises them all with one scale."""

import math
import os

SCALE_VARIABLE = "MESH_HARNESS_TIME_SCALE"


def _read_scale() -> float:
    text = os.environ.get(SCALE_VARIABLE, "").strip() or "1"
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not 1 <= scale <= 1000:  # shorter waits would take a slow rank for a stuck one
        raise ValueError(f"{SCALE_VARIABLE} must be a number from 1 to 1000, not {text!r}")
    return scale


SCALE = _read_scale()

# Starting and ending ranks

# Watching for hangs

# A real job, under attach

# The emulated GPU

# Training

# Bisect
