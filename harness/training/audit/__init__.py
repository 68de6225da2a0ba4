"""Watches the optimizer steps of any training loop.

`rank/` captures each step, with no collective. `judge/` holds the ranks' digests to the audit's rules,
and `record/` keeps the values on disk and compares two runs. Only `rank/` needs torch.
"""

from pathlib import Path
from typing import NamedTuple

from harness._util import frames

frames.mark(__file__, frames.Role.OBSERVER)

MOST_STEPS = 1000  # of a record


class Request(NamedTuple):
    """For a record."""

    path: Path
    steps: int | None
    size: int

    @property
    def size_limit(self) -> str:
        return f"{self.size:,} bytes"


RULES = {
    "live-parameters": "The optimizer holds the parameters that the model uses.",
    "trained-parameters": "Some optimizer holds each parameter that gets a gradient.",
    "equal-weights": "Replicas have equal weights.",
    "reduced-gradients": "Each gradient is reduced, so replicas have equal gradients.",
    "equal-state": "Replicas have equal optimizer state.",
    "equal-settings": "Ranks agree on the learning rate and the optimizer's other settings.",
    "equal-steps": "Ranks that train one model take the same number of steps.",
    "different-rows": "Data-parallel ranks read different rows.",
    "same-rows": "Tensor-parallel ranks read the same rows.",
    "sampler-split": "Distributed samplers split an epoch without overlap.",
    "sampler-reshuffle": "A sampler that shuffles has a new order for each epoch.",
}
