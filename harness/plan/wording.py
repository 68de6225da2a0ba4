"""Small pieces shared by the messages."""

import reprlib
from collections.abc import Sequence

from harness.plan.model import REPLICATE, SHARD, TENSOR

KeyPath = tuple[str, ...]

# Messages call the degrees what configs call them.
DEGREE_KEY = {axis: f"{axis}_degree" for axis in (REPLICATE, SHARD, TENSOR)}
SHORT_NAME = {REPLICATE: "replicate", SHARD: "shard", TENSOR: "tensor"}


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 4000 else "a huge number"  # repr() would raise


_BRIEF = _Brief()
_BRIEF.maxlist = _BRIEF.maxtuple = 8
_BRIEF.maxlevel = 3
_BRIEF.maxstring = 80

PATCH_CURE = (
    "Launch with `composer -m harness.composer train.py CONFIG`, "
    "or call harness.composer.patch() before making the Trainer."
)


def brief(value: object) -> str:
    """A user's value, short and with control characters escaped."""
    return _BRIEF.repr(value)


def listed(items: Sequence[object], last: str = "and", limit: int = 12) -> str:
    """'a, b and c', cut short past the limit."""
    words = [str(item) for item in items[:limit]]
    if len(items) > limit:
        words.append(f"{len(items) - limit} more")
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} {last} {words[-1]}"


def dotted(path: KeyPath) -> str:
    """A place in a config, as an override would name it."""
    words = (key if isinstance(key, str) else brief(key) for key in path)
    return ".".join(word if word.isprintable() and len(word) < 80 else brief(word) for word in words)
