"""Turns a dump of Flight Recorder into a history. The format is that of c10d's FlightRecorderDetail.hpp.

Three things in it mislead. The parts of a batch stay "scheduled" for ever, and only the batch's own entry,
which follows them, ends. Messages are not numbered by pair. And `pg_status` has one counter for a group,
which holds the number of its last collective or of its last message, whichever came later.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from harness._util.calls import compact, group_label
from harness.hangs.dumps.entries import BATCH, Entry, Shapes, printable
from harness.hangs.dumps.history import CallSequence, End, History

MOST_RANKS = 2**20

_MESSAGE = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_MAKES_A_BATCH = "batch_isend_irecv"


class _Status(NamedTuple):
    enqueued: int
    completed: int


def history_of(
    dump: Mapping[str, Any], rank: int, known: Mapping[str, Sequence[int]] | None = None
) -> History:
    """`known` has the only groups that count, with their members. A malformed dump may raise anything."""
    if "version" not in dump:
        raise ValueError("it has no version, as every dump does")
    reader = _Reader(dump, rank, known)
    by_group = defaultdict(list)
    for entry in reader.entries:
        by_group[entry["process_group"][0]].append(entry)
    for entries in (by_group[name] for name in by_group if known is None or name in known):
        if not reader.add_if_plain(entries):
            for _, alike in groupby(entries, key=_numbers):
                reader.add(list(alike))
    if known is None:
        reader.add_statuses()
    return reader.history


def _numbers(entry: Entry) -> tuple[Any, ...]:
    """The entries of a batch share these."""
    return entry["profiling_name"].partition(":")[0], entry["collective_seq_id"], entry.get("p2p_seq_id")


class _Reader:
    def __init__(self, dump: Mapping[str, Any], rank: int, known: Mapping[str, Sequence[int]] | None) -> None:
        self._rank, self._known, self._shapes = rank, known, Shapes()
        self._configs = dump.get("pg_config", {})
        self._groups = {name: _members(each["ranks"]) for name, each in self._configs.items()} | dict(
            known or {}
        )
        self._statuses = {
            int(number): _Status(
                int(each["last_enqueued_collective"]), int(each["last_completed_collective"])
            )
            for number, each in dump.get("pg_status", {}).items()
        }
        self.entries = entries = sorted(dump.get("entries", ()), key=itemgetter("record_id"))
        self._ids = set(map(itemgetter("record_id"), entries))
        self._recorded = entries[-1]["record_id"] + 1 if entries else 0
        lacks_some = (
            len(entries) < self._recorded
            if entries
            else any(s.completed > 0 for s in self._statuses.values())
        )
        filtered = lacks_some and known is None and all(_end(entry) is End.UNFINISHED for entry in entries)
        # gloo has one heading, which each new group overwrites.
        is_one_world = (
            "" in self._configs
            and len(self._statuses) == 1
            and {e["process_group"][1] for e in entries} == {"default_pg"}
        )
        self.history = History(
            wrapped=lacks_some and not filtered,
            filtered=filtered,
            least_world_size=max(
                (members[-1] + 1 for members in self._groups.values() if members), default=0
            ),
            knows_world_size=is_one_world
            or any(each.get("desc") == "default_pg" for each in self._configs.values()),
        )
        self._is_whole = not lacks_some

    def add_if_plain(self, entries: list[Entry]) -> bool:
        """Most groups have only lone collectives, one after another. Those are read a column at a time."""
        first, titles = entries[0], set(map(itemgetter("profiling_name"), entries))
        start, backends = first["collective_seq_id"], {title.partition(":")[0] for title in titles}
        if (
            self.history.filtered
            or len(backends) > 1
            or any(entry.get("p2p_seq_id") or entry.get("is_p2p") for entry in entries)
            or list(map(itemgetter("collective_seq_id"), entries)) != list(range(start, start + len(entries)))
        ):
            return False
        (name, description), backend = first["process_group"], backends.pop()
        members = self._groups.get(name)
        lane = self.history.lanes[lane_key(name, backend, members)] = _lane(
            description, members, backend, start
        )
        lane.shapes += self._shapes.of_all(entries)
        lane.numbers.extend([entry["record_id"] + 1 for entry in entries])
        lane.ends.extend(map(_end, entries))
        return True

    def add(self, batch: list[Entry]) -> None:
        """A batch, or a lone call."""
        last = batch[-1]
        name, description = last["process_group"]
        backend, _, title = last["profiling_name"].partition(":")
        members, end = self._groups.get(name), _end(last)
        key = lane_key(name, backend, members)
        if end is End.UNFINISHED and title != BATCH and self._has_lost_its_end(batch):
            end = End.FINISHED
        if last.get("p2p_seq_id"):
            self.history.with_messages.add(key)
        if not last.get("is_p2p"):
            position, lane = int(last["collective_seq_id"]), self.history.lanes.get(key)
            if lane is None or position != lane.first + len(lane.shapes):  # as when a group is made anew
                lane = self.history.lanes[key] = _lane(description, members, backend, position)
            lane.add(self._shapes.of(last, title, is_sized=len(batch) == 1), last["record_id"] + 1, end)
        elif members and (self._is_whole or end is not End.FINISHED):
            # A batch that still lacks its own entry is being made, so the host is not yet held by it.
            is_being_made = (
                end is End.UNFINISHED and title != BATCH and self._known is None and _is_batched(batch)
            )
            self._add_messages(batch, key, members, End.FINISHED if is_being_made else end)

    def _add_messages(self, batch: list[Entry], group_key: str, members: Sequence[int], end: End) -> None:
        for entry in batch:
            backend, _, title = entry["profiling_name"].partition(":")
            if message := _MESSAGE.match(title):
                op, peer, number = message[1], members[int(message[3])], entry["record_id"] + 1
                if (key := pair_key(group_key, op, self._rank, peer)) not in self.history.lanes:
                    pair = compact([*{self._rank, peer}])
                    self.history.lanes[key] = _lane(entry["process_group"][1], pair, backend, 1)
                self.history.lanes[key].add(self._shapes.of(entry, op, is_sized=True), number, end)
                if end is End.UNFINISHED:
                    self.history.batches[number] = batch[0]["record_id"] + 1

    def _has_lost_its_end(self, batch: list[Entry]) -> bool:
        """Whether these are the parts of a batch whose own entry was left out, as it had finished."""
        last = batch[-1]
        if not self.history.filtered or last["record_id"] + 1 in self._ids:
            return False
        status, is_message = self._statuses.get(last.get("pg_id", -1)), last.get("is_p2p")
        if len(batch) > 1 or (status and status.enqueued == status.completed):
            return True
        if is_message and last.get("frames"):
            return _is_batched(batch)
        if not is_message and last.get("p2p_seq_id"):
            return False
        return bool(status and last["p2p_seq_id" if is_message else "collective_seq_id"] <= status.completed)

    def add_statuses(self) -> None:
        """How far it has come in each group of which no entry is left."""
        if self._is_whole:
            return
        names = {entry.get("pg_id"): entry["process_group"][0] for entry in self.entries}
        # A status goes by this rank's own count of its groups, and a name by the job's. Both rise together.
        if len(self._configs) == len(self._statuses) and all(map(str.isdecimal, self._configs)):
            in_order = dict(zip(sorted(self._statuses), sorted(self._configs, key=int), strict=True))
            for number, name in in_order.items() if names.items() <= in_order.items() else ():
                key, status = lane_key(name, "nccl", self._groups[name]), self._statuses[number]
                if number not in names and status.enqueued == status.completed:
                    description, first = self._configs[name].get("desc"), max(status.completed, 0) + 1
                    self.history.lanes[key] = _lane(description, self._groups[name], "nccl", first)
        self.history.counted = self._recorded == sum(
            max(each.enqueued, 0) for each in self._statuses.values()
        )


def _lane(description: str, members: Sequence[int] | None, backend: str, first: int) -> CallSequence:
    return CallSequence(printable(group_label(description)), members, backend != "gloo", first)


def _is_batched(batch: list[Entry]) -> bool:
    return len(batch) > 1 or any(frame["name"] == _MAKES_A_BATCH for frame in batch[0].get("frames", ()))


def lane_key(name: str, backend: str, members: Sequence[int] | None) -> str:
    """On torch 2.7, the parts of a split group share a name."""
    return f"{name} {backend} from {members[0] if members else '?'}"


def pair_key(group_key: str, op: str, rank: int, peer: int) -> str:
    return f"{group_key} {rank}>{peer}" if op == "send" else f"{group_key} {peer}>{rank}"


def _end(entry: Entry) -> End:
    if entry["state"] == "completed":
        return End.FINISHED
    return (
        End.UNKNOWN if entry.get("retired") and entry["profiling_name"].startswith("gloo") else End.UNFINISHED
    )


def _members(ranks: str | list[int]) -> Sequence[int] | None:
    return _parsed(ranks) if isinstance(ranks, str) else _checked(ranks)


@lru_cache(maxsize=2**12)
def _parsed(text: str) -> Sequence[int] | None:
    return _checked(json.loads(text))


def _checked(ranks: list[int]) -> Sequence[int] | None:
    if not all(type(rank) is int and 0 <= rank < MOST_RANKS for rank in ranks):
        raise ValueError(f"a group's ranks are not all from 0 to {MOST_RANKS - 1}")
    return compact(ranks) if ranks else None
