"""Turns a dump of Flight Recorder into a history. The format is that of c10d's FlightRecorderDetail.hpp."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from harness._util.calls import compact, group_label
from harness._util.frames import Frame, Site, users_frames
from harness.hangs.dumps.history import CallSequence, End, History, Shape, shared

MOST_RANKS = 2**20

_MESSAGE = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_OPS = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Short": "int16", "Char": "int8", "Byte": "uint8"}
# The side whose size is the same on every member.
_SIZED = dict.fromkeys(("all_reduce", "all_gather", "broadcast", "reduce"), "input")
_SIZED |= {"reduce_scatter": "output", "send": "output", "recv": "output"}
_BATCH = "coalesced"

Entry = Mapping[str, Any]


def history_of(
    dump: Mapping[str, Any], rank: int, known: Mapping[str, Sequence[int]] | None = None
) -> History:
    """`known` has the only groups that count, with their members. A malformed dump may raise anything."""
    groups = {name: _members(config["ranks"]) for name, config in dump.get("pg_config", {}).items()} | dict(
        known or {}
    )
    if "version" not in dump:
        raise ValueError("it has no version, as every dump does")
    entries = sorted(dump.get("entries", ()), key=lambda entry: entry["record_id"])
    history = History(wrapped=bool(entries and entries[0]["record_id"]))
    # The calls of a batch share its numbers, and only its last entry ever changes state.
    lasts = {_numbers(entry): entry for entry in entries}
    for entry in entries:
        name, description = entry["process_group"]
        if known is not None and name not in known:
            continue
        backend, _, title = entry["profiling_name"].partition(":")
        last, members = lasts[_numbers(entry)], groups.get(name)
        key, position = lane_key(name, backend, members), int(entry["collective_seq_id"])
        if entry.get("is_p2p"):
            # Messages are not numbered by pair, so only those in flight can be matched.
            if _end(last) is End.FINISHED or not members or not (message := _MESSAGE.match(title)):
                continue
            title, peer = message[1], members[int(message[3])]
            key, members = pair_key(key, title, rank, peer), compact([*{rank, peer}])
            position = history.lanes[key].last + 1 if key in history.lanes else 1
        elif entry is not last:
            continue
        lane = history.lanes.get(key)
        if lane is None or position != lane.last + 1:  # as after a group of that name is made anew
            lane = history.lanes[key] = CallSequence(
                _text(group_label(description)), members, backend != "gloo", position
            )
        lane.add(_shape(entry, title), entry["record_id"] + 1, _end(last))
    return history


def lane_key(name: str, backend: str, members: Sequence[int] | None) -> str:
    """On torch 2.7, the parts of a split group share a name."""
    return f"{name} {backend} from {members[0] if members else '?'}"


def pair_key(group_key: str, op: str, rank: int, peer: int) -> str:
    return f"{group_key} {rank}>{peer}" if op == "send" else f"{group_key} {peer}>{rank}"


def _numbers(entry: Entry) -> tuple[Any, ...]:
    return entry["process_group"][0], entry["collective_seq_id"], entry.get("p2p_seq_id")


def _end(entry: Entry) -> End:
    if entry["state"] == "completed":
        return End.FINISHED
    return (
        End.UNKNOWN if entry.get("retired") and entry["profiling_name"].startswith("gloo") else End.UNFINISHED
    )


def _members(ranks: str | list[int]) -> Sequence[int] | None:
    return _parsed(ranks if isinstance(ranks, str) else json.dumps(ranks))


@lru_cache(maxsize=2**12)
def _parsed(text: str) -> Sequence[int] | None:
    ranks = json.loads(text)
    if not all(type(rank) is int and 0 <= rank < MOST_RANKS for rank in ranks):
        raise ValueError(f"a group's ranks are not all from 0 to {MOST_RANKS - 1}")
    return compact(ranks) if ranks else None


@lru_cache(maxsize=256)
def op_named(title: str) -> str:
    """`all_gather` for `_all_gather_base`, `allgather_into_tensor_coalesced` and the like."""
    if "barrier" in title:
        return "barrier"
    op = re.sub(r"^_|_(base|oop|single|into|tensor|object).*|_coalesced$", "", title)
    return _text(_OPS.get(op, op))


def _shape(entry: Entry, title: str) -> Shape:
    op, dtype, size = op_named(title), None, None
    if (side := _SIZED.get(op)) and _BATCH not in title and entry[f"{side}_sizes"]:
        dtype, size = entry[f"{side}_dtypes"][0], sum(map(math.prod, entry[f"{side}_sizes"]))
    frames = tuple([(each["filename"], each["line"], each["name"]) for each in entry.get("frames", ())])
    return _built(op, dtype, size, frames)


@lru_cache(maxsize=2**12)
def _built(op: str, dtype: str | None, size: int | None, frames: tuple[Frame, ...]) -> Shape:
    terms = {
        "operation": None if op in ("send", "recv", _BATCH) else op,
        "dtype": dtype and _text(_DTYPES.get(dtype, dtype.lower())),
        "size": size,
    }
    needs_all = op in ("barrier", "all_reduce", "all_gather", "reduce_scatter", "send", "recv")
    return shared(
        Shape(op, tuple(term for term in terms.items() if term[1] is not None), _site(frames), needs_all)
    )


def _site(frames: tuple[Frame, ...]) -> Site:
    """Reports quote the source, so a dump must not be able to name just any file."""
    return users_frames(
        [(_text(file), int(line), _text(name)) for file, line, name in frames if file.endswith(".py")]
    )


def _text(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:300])
