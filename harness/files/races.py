"""Finds two ranks that use one path, one of them changing it, with nothing to order them."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from harness._util.frames import Site, parse_dump
from harness.files import habits
from harness.files.events import Event, Found
from harness.files.order import Actor, Clock, Order, Rank, merged


class Kind(Enum):
    READ_AND_WRITE = auto()
    TWO_WRITERS = auto()
    MADE = auto()  # the later one needs what the earlier one makes
    REMOVED = auto()
    CHECK_THEN_MKDIR = auto()


class Access(NamedTuple):
    actor: Actor
    event: Event

    @property
    def stack(self) -> Site:
        return parse_dump(self.event.stack)


class Race(NamedTuple):
    kind: Kind
    earlier: Access
    later: Access


Latest = dict[Actor, Access]


@dataclass(slots=True)
class _Entry:
    """A name in a folder."""

    children: dict[str, "_Entry"] = field(default_factory=lambda: defaultdict(_Entry))
    made: Access | None = None  # None if it was there before the run
    removed: Access | None = None
    seen: dict[Actor, int] = field(default_factory=dict)  # when each first knew that it is there
    told: Clock = field(default_factory=dict)  # what its being there, or gone, tells whoever looks
    renamed: bool = False
    contents: Clock = field(default_factory=dict)
    openers: Latest = field(default_factory=dict)
    writes: Latest = field(default_factory=dict)
    appends: Latest = field(default_factory=dict)  # ranks may share these
    reads: Latest = field(default_factory=dict)
    uses: Latest = field(default_factory=dict)  # of it, or of anything inside it


class Races:
    def __init__(self) -> None:
        self.order, self._root = Order(), _Entry()
        self._last: Latest = {}
        self._opened: Latest = {}  # a reader may lock the file before it reads
        self._unjudged: dict[object, Race] = {}  # a process may learn its rank only later
        self._judged: set[object] = set()

    def add(self, event: Event) -> None:
        access = Access(actor := self.order.actor_of(event), event)
        opened = self._opened.pop(actor, None)
        if opened and event.kind == "lock" and event.path == opened.event.path:
            self.order.add(event)
            self._read(opened)
            return
        if opened:
            self._read(opened)
        if self.order.add(event) or not event.path:
            return
        match event.kind:
            case "read":
                self._opened[actor] = access
            case "check":
                self._check(access)
            case "list":
                self._list(access)
            case "create" | "reopen" | "update" | "truncate" | "mkdir" | "mkdir again" | "link" | "symlink":
                self._make(access)
            case "write":
                self._write(access, self._entries(event.path)[-1])
            case "write in place":
                self._append(access, self._entries(event.path)[-1])
            case "remove":
                self._remove(access, self._use(access, event.path)[-1])
            case "rename" if event.other and event.other != event.path:
                self._rename(access)
        self._last[actor] = access

    def found(self) -> list[tuple[Race, tuple[Rank, Rank]]]:
        """The races between two ranks of one job that have not been given yet."""
        races = []
        for key, race in list(self._unjudged.items()):
            first, second = (self.order.rank_of(side.actor) for side in (race.earlier, race.later))
            if first and second and first != second:
                self._judged.add(key)
                del self._unjudged[key]
                if first.job == second.job and not _is_harmless(race):
                    races.append((race, (first, second)))
        return races

    def _entries(self, path: str) -> list[_Entry]:
        entries = [self._root]
        for name in path.split("/")[1:]:
            entries.append(entries[-1].children[name])
        return entries

    def _stamp(self, access: Access) -> Clock:
        return self.order.stamp(access.actor, access.event.serial)

    def _is_after(self, access: Access, other: Access | None) -> bool:
        if other is None or other.actor.pid == access.actor.pid:
            return True
        return self.order.clock(access.actor).get(other.actor, 0) >= other.event.serial

    def _require(self, kind: Kind, access: Access, *others: Access | None) -> None:
        for other in others:
            if other and not self._is_after(access, other):
                key = kind, other.actor, access.actor, other.event.stack, access.event.stack
                if key not in self._judged:
                    self._unjudged.setdefault(key, Race(kind, other, access))

    def _use(self, access: Access, path: str, makes: bool = False) -> list[_Entry]:
        """Each part of the path must be there, but for the last if the call makes it."""
        entries, actor = self._entries(path), access.actor
        clock = self._stamp(access)
        for entry in entries[:-1] if makes else entries:
            self._require(Kind.REMOVED, access, entry.removed)
            if entry.made and not any(clock.get(who, 0) >= serial for who, serial in entry.seen.items()):
                self._require(Kind.MADE, access, entry.made)
            if entry.renamed:  # the name leads here only once the rename is over
                self.order.learn(actor, entry.told)
        for entry in entries:
            entry.uses[actor] = access
        return entries

    def _check(self, access: Access) -> None:
        actor, event = access
        entries, last = self._entries(event.path), self._last.get(actor)
        entry = entries[-1]
        if event.number == Found.NOTHING:
            self.order.learn(actor, entry.told if entry.removed and not entry.made else {})
            return
        if entry.made and entry.made.event.kind == "mkdir":
            self._require(Kind.CHECK_THEN_MKDIR, access, entry.made)
        self._stamp(access)
        # `exist_ok` looks too, after its mkdir has failed, but would go on whatever it saw.
        if not (last and last.event.kind == "mkdir again" and last.event.path == event.path):
            for each in entries:
                self.order.learn(actor, each.told if each is entry or each.renamed else {})
        for each in entries:
            each.seen.setdefault(actor, event.serial)

    def _list(self, access: Access) -> None:
        for child in self._use(access, access.event.path)[-1].children.values():
            self.order.learn(access.actor, child.told)

    def _read(self, access: Access) -> None:
        entry = self._use(access, access.event.path)[-1]
        self.order.learn(access.actor, entry.told)
        self._require(Kind.READ_AND_WRITE, access, *entry.writes.values())
        self.order.learn(access.actor, entry.contents)
        entry.reads[access.actor] = access

    def _make(self, access: Access) -> None:
        actor, event = access
        if event.kind == "mkdir":  # which may fail for want of a parent
            self._use(access, event.path, makes=True)
        if event.kind.startswith("mkdir"):  # it has shown that the whole path is there
            for each in self._entries(event.path)[:-1]:
                each.seen.setdefault(actor, event.serial)
        entry = self._use(access, event.path, makes=True)[-1]
        if not self._is_after(access, entry.removed) and habits.catches(access.stack):
            self.order.learn(actor, entry.told)  # a lock that is taken by making a name
        self._require(Kind.REMOVED, access, entry.removed)
        if event.kind == "mkdir again":
            self._require(Kind.CHECK_THEN_MKDIR, access, entry.made)
        else:
            entry.told = merged(entry.told, self.order.clock(actor))
        if event.kind in ("create", "mkdir", "link", "symlink"):
            entry.made = access
        entry.seen.setdefault(actor, event.serial)
        entry.openers[actor] = access
        if event.kind == "truncate":
            self._write(access, entry)

    def _write(self, access: Access, entry: _Entry) -> None:
        access = _at_its_open(access, entry)
        entry.contents = self._stamp(access)
        self._require(Kind.TWO_WRITERS, access, *entry.writes.values(), *entry.appends.values())
        self._require(Kind.READ_AND_WRITE, access, *entry.reads.values())
        entry.writes[access.actor] = access
        for each in self._entries(access.event.path):
            each.uses[access.actor] = access

    def _append(self, access: Access, entry: _Entry) -> None:
        access = _at_its_open(access, entry)
        self._stamp(access)
        self._require(Kind.TWO_WRITERS, access, *entry.writes.values())
        entry.appends[access.actor] = access
        for each in self._entries(access.event.path):
            each.uses[access.actor] = access

    def _remove(self, access: Access, entry: _Entry, path: str = "") -> None:
        self._require(Kind.REMOVED, access, *entry.uses.values())
        folder, _, name = (path or access.event.path).rpartition("/")
        self._entries(folder)[-1].children[name] = _Entry(removed=access, told=self.order.clock(access.actor))

    def _rename(self, access: Access) -> None:
        actor, event = access
        entry = self._use(access, event.other)[-1]
        self._remove(access, entry, event.other)
        *_, folder, old = self._use(access, event.path, makes=True)
        entry.made, entry.seen = (old.made, old.seen) if event.number else (access, {})
        entry.seen.setdefault(actor, event.serial)
        entry.told, entry.renamed = merged(old.told, self.order.clock(actor)), True
        entry.removed, entry.uses = old.removed, old.uses
        folder.children[event.path.rpartition("/")[2]] = entry


def _at_its_open(access: Access, entry: _Entry) -> Access:
    """A write has no stack of its own."""
    opener = entry.openers.get(access.actor) or entry.openers.get(Actor(access.actor.pid, False))
    return Access(access.actor, access.event._replace(stack=opener.event.stack)) if opener else access


def _is_harmless(race: Race) -> bool:
    earlier, later = race.earlier, race.later
    match race.kind:
        case Kind.READ_AND_WRITE:
            return habits.polls((earlier if earlier.event.kind == "read" else later).stack)
        case Kind.MADE:
            return habits.catches(later.stack) or habits.polls(later.stack) or _makes_parents(later)
        case Kind.REMOVED:
            user = earlier if later.event.kind in ("remove", "rename") else later
            return not user.event.kind.startswith("write") and habits.forgives(user.stack)
        case Kind.CHECK_THEN_MKDIR if later.event.kind == "check":
            return not habits.guards(later.stack, earlier.stack) or habits.forgives(earlier.stack)
        case Kind.CHECK_THEN_MKDIR:
            return habits.forgives(later.stack)
    return False


def _makes_parents(access: Access) -> bool:
    """Whether it would have made the folder that it needs, or does without."""
    return access.event.kind not in ("create", "read", "reopen", "truncate") and habits.forgives(access.stack)
