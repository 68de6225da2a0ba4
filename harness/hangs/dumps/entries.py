"""What one entry of a dump says of its call."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any

from harness._util.frames import Frame, Site, users_frames
from harness.hangs.dumps.history import Shape, shared

_OPS = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Short": "int16", "Char": "int8", "Byte": "uint8"}
# The side whose size is the same on every member.
_SIZED = dict.fromkeys(("all_reduce", "all_gather", "broadcast", "reduce"), ("input_sizes", "input_dtypes"))
_SIZED |= dict.fromkeys(("reduce_scatter", "send", "recv"), ("output_sizes", "output_dtypes"))
_CALL = itemgetter("profiling_name", "input_sizes", "input_dtypes", "output_sizes", "output_dtypes")
BATCH = "coalesced"

Entry = Mapping[str, Any]


class Shapes:
    """Of one dump, whose entries share the objects of their frames."""

    def __init__(self) -> None:
        self._known: dict[object, Shape] = {}

    def of(self, entry: Entry, title: str, is_sized: bool) -> Shape:
        op, dtype, size, frames = op_named(title), None, None, entry.get("frames", ())
        if is_sized and (side := _SIZED.get(op)) and BATCH not in title and entry[side[0]]:
            dtype, size = entry[side[1]][0], sum(map(math.prod, entry[side[0]]))
        if (shape := self._known.get(key := (op, dtype, size, *map(id, frames)))) is None:
            places = tuple((each["filename"], each["line"], each["name"]) for each in frames)
            shape = self._known[key] = _built(op, dtype, size, places)
        return shape

    def of_all(self, entries: Iterable[Entry]) -> Iterator[Shape]:
        """Of lone calls. Training is a loop, so most are like what last followed the same call."""
        followers: dict[int, tuple[object, Shape]] = {}
        before = 0
        for entry in entries:
            call = _CALL(entry), entry.get("frames")
            if (follower := followers.get(before)) is None or follower[0] != call:
                title = entry["profiling_name"].partition(":")[2]
                follower = followers[before] = call, self.of(entry, title, is_sized=True)
            before = id(follower[1])
            yield follower[1]


@lru_cache(maxsize=256)
def op_named(title: str) -> str:
    """`all_gather` for `_all_gather_base`, `allgather_into_tensor_coalesced` and the like."""
    if "barrier" in title:
        return "barrier"
    op = re.sub(r"^_|_(base|oop|single|into|tensor|object).*|_coalesced$", "", title)
    return printable(_OPS.get(op, op))


@lru_cache(maxsize=2**12)
def _built(op: str, dtype: str | None, size: int | None, frames: tuple[Frame, ...]) -> Shape:
    terms = {
        "operation": None if op in ("send", "recv", BATCH) else op,
        "dtype": dtype and printable(_DTYPES.get(dtype, dtype.lower())),
        "size": size,
    }
    needs_all = op in ("barrier", "all_reduce", "all_gather", "reduce_scatter", "send", "recv")
    return shared(
        Shape(op, tuple(term for term in terms.items() if term[1] is not None), _site(frames), needs_all)
    )


def _site(frames: tuple[Frame, ...]) -> Site:
    """Reports quote the source, so a dump must not be able to name just any file."""
    return users_frames(
        [(printable(file), int(line), printable(name)) for file, line, name in frames if file.endswith(".py")]
    )


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:300])
