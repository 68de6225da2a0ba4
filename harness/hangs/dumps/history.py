"""The recent calls of one rank, in little memory."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from harness._util.calls import Terms
from harness._util.frames import Site


class End(IntEnum):
    FINISHED = 0
    UNFINISHED = 1
    UNKNOWN = 2  # gloo's record is the same for a call that ended well and for one that timed out


class Shape(NamedTuple):
    """What a call has in common with its repeats."""

    op: str
    terms: Terms
    site: Site
    needs_all: bool
    first_use: bool = False


@dataclass
class CallSequence:
    """A run of calls at consecutive positions. An empty one tells only how many have finished."""

    group: str
    members: Sequence[int] | None  # None if the record does not say
    queued: bool
    first: int
    shapes: list[Shape] = field(default_factory=list)
    numbers: "array[int]" = field(default_factory=lambda: array("q"))  # among all of the rank's calls
    ends: bytearray = field(default_factory=bytearray)

    @property
    def last(self) -> int:
        return self.first + len(self.shapes) - 1

    def add(self, shape: Shape, number: int, end: End) -> None:
        self.shapes.append(shape)
        self.numbers.append(number)
        self.ends.append(end)


@dataclass
class History:
    lanes: dict[str, CallSequence] = field(default_factory=dict)
    wrapped: bool = False  # older calls have been dropped, so a lane may be missing altogether
    filtered: bool = False  # finished calls have been left out
    batches: dict[int, int] = field(default_factory=dict)  # of unfinished messages, by number
    # What only a dump's heading tells.
    counted: bool = False  # the empty lanes are sure to count collectives, and not messages
    with_messages: set[str] = field(default_factory=set)  # lanes whose groups have also carried messages
    least_world_size: int = 0
    knows_world_size: bool = False

    @property
    def newest(self) -> int:
        """The number of its latest call."""
        return max((lane.numbers[-1] for lane in self.lanes.values() if lane.numbers), default=0)


@lru_cache(maxsize=2**16)
def shared(shape: Shape) -> Shape:
    """One object for equal shapes, whichever rank they come from."""
    return shape


def as_plain(history: History) -> Any:
    """For JSON."""
    shapes = {shape: None for lane in history.lanes.values() for shape in lane.shapes}
    indices = {shape: index for index, shape in enumerate(shapes)}
    lanes = {
        key: [
            lane.group,
            _spaced(lane.members or ()),
            lane.queued,
            lane.first,
            [*zip(map(indices.get, lane.shapes), lane.numbers, lane.ends, strict=True)],
        ]
        for key, lane in history.lanes.items()
    }
    return {
        "shapes": list(shapes),
        "lanes": lanes,
        "wrapped": history.wrapped,
        "batches": [*history.batches.items()],
    }


def from_plain(plain: Any) -> History:
    shapes = [shared(Shape(*frozen(shape))) for shape in plain["shapes"]]
    history = History(wrapped=plain["wrapped"], batches=dict(plain["batches"]))
    for key, (group, members, queued, first, calls) in plain["lanes"].items():
        members = range(*members["range"]) if isinstance(members, dict) else tuple(members)
        lane = history.lanes[key] = CallSequence(group, members or None, queued, first)
        for shape, number, end in calls:
            lane.add(shapes[shape], number, end)
    return history


def _spaced(members: Sequence[int]) -> Any:
    return {"range": [members.start, members.stop, members.step]} if isinstance(members, range) else members


def frozen(value: Any) -> Any:
    """JSON's lists as tuples again."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value
