"""What a run did to a folder, as changes to names and to contents.

As in a file system, a name leads to a node, so a write does not care what its file is called by then.
"""

import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from harness.crash import NoAnswer
from harness.files.events import Event
from harness.files.order import Actor, Clock, Rank
from harness.files.races import Races

PAGE = 4096  # a kill can split a write only between two pages
_ALL = sys.maxsize


@dataclass(eq=False)
class Version:
    """A file's bytes, as they were just before it was overwritten or removed."""

    source: Path | None = None
    begun_by: "Change | None" = None


class Data(NamedTuple):
    version: Version | None = None
    size: int = 0
    under: "Data | None" = None  # what a write in place has not yet covered


@dataclass(eq=False)
class Node:
    is_folder: bool = False
    target: str | None = None  # of a symbolic link
    children: dict[str, "Node"] = field(default_factory=dict)
    made_by: "Change | None" = None  # if that is a mkdir
    version: Version = field(default_factory=Version)
    data: Data = field(default_factory=Data)
    synced: Data = field(default_factory=Data)


@dataclass(eq=False)
class Change:
    event: Event
    actor: Actor
    rank: Rank | None
    clock: Clock
    step: int  # optimizer steps taken by then
    names: dict[tuple[Node, str], Node | None] = field(default_factory=dict)
    data: dict[Node, Data] = field(default_factory=dict)
    synced: dict[Node, Data] = field(default_factory=dict)
    makes_too: list["Change"] = field(default_factory=list)  # folders that another rank was first to make
    unfinished: bool = False


class History:
    def __init__(self, events: Iterable[Event], folder: Path, existed: bool, scratch: Path) -> None:
        """The folder must be as the run left it. What it holds is copied to `scratch`."""
        self.folder, self._top = folder, Node(is_folder=True)
        self.parent = self._nodes(str(folder.parent))[-1]
        self.first = self._nodes(str(folder))[-1] if existed else None
        self.changes: list[Change] = []
        self.steps = 0
        self.written_elsewhere: set[str] = set()  # once training had begun
        self._races = Races()
        self._steps: dict[int, int] = {}  # by process
        self._bursts: dict[Actor, list[Change]] = {}  # writes to one file, with nothing between them
        self._latest: dict[Version, tuple[Change, Node]] = {}
        for event in events:
            self._add(event)
        for actor in list(self._bursts):
            self._end_burst(actor)
        self._copy_what_is_left(scratch)
        self._add_unseen_writes()
        self.changes.sort(key=lambda change: change.event.serial)

    def _holds(self, path: str) -> bool:
        return Path(path).is_relative_to(self.folder)

    def _nodes(self, folder: str) -> list[Node]:
        nodes = [self._top]
        for name in Path(folder).parts[1:]:
            nodes.append(nodes[-1].children.setdefault(name, Node(is_folder=True)))
        return nodes

    def _place(self, path: str) -> tuple[Node, str]:
        return self._nodes(str(Path(path).parent))[-1], Path(path).name

    def _at(self, path: str) -> Node:
        """One that we have not seen made is taken for a file."""
        parent, name = self._place(path)
        return parent.children.setdefault(name, Node())

    def _name(self, change: Change, path: str, node: Node | None) -> None:
        parent, name = self._place(path)
        change.names[parent, name] = node
        if node:
            parent.children[name] = node
            above = self._nodes(str(Path(path).parent))
            change.makes_too += [each.made_by for each in above if each.made_by]
        else:
            parent.children.pop(name, None)

    def _add(self, event: Event) -> None:
        order = self._races.order
        self._races.add(event)
        actor = order.actor_of(event)
        if event.kind == "step":
            self._steps[event.pid], self.steps = event.number, max(self.steps, event.number)
        if event.kind in ("step", "give", "device give", "unlock"):
            self._end_burst(actor)
        elif event.kind == "kept":
            node = self._at(event.path)
            node.version.source, node.version = Path(event.other), Version(begun_by=node.version.begun_by)
        elif event.kind in _CHANGING:
            step = self._steps.get(actor.pid, self.steps)
            change = Change(event, actor, order.rank_of(actor), order.stamp(actor, event.serial), step)
            self._apply(change)
            self._keep(change)

    def _apply(self, change: Change) -> None:
        event = change.event
        match event.kind:
            case "mkdir" if Path(event.path) not in self.folder.parents:  # those have their nodes
                self._name(change, event.path, Node(is_folder=True, made_by=change))
            case "symlink":
                self._name(change, event.path, Node(target=event.other))
            case "remove":
                self._name(change, event.path, None)
            case "create" | "truncate" | "reopen" | "update":
                self._open(change)
            case "write" | "write in place":
                node = self._at(event.path)
                before, node.data = node.data, Data(node.version, event.number)
                change.data[node] = node.data._replace(under=before)  # until its burst is over
                if node.version.begun_by and not event.stack:
                    change.event = event._replace(stack=node.version.begun_by.event.stack)
            case "rename" | "link" if event.other != event.path:
                self._move(change)
            case "sync":
                for _, node in _walk(self._at(event.path) if event.path else self._top, "", not event.path):
                    change.synced[node] = node.synced = node.data

    def _open(self, change: Change) -> None:
        if change.event.kind == "create":
            self._name(change, change.event.path, Node())
        node = self._at(change.event.path)
        if change.event.kind == "truncate":
            change.data[node] = change.synced[node] = node.data = node.synced = Data()
        node.version.begun_by = change
        if self._holds(change.event.path):
            self._latest[node.version] = change, node

    def _move(self, change: Change) -> None:
        event, moved = change.event, self._at(change.event.other)
        if event.kind == "rename":
            self._name(change, event.other, None)
        self._name(change, event.path, moved)
        for _, node in _walk(moved, ""):
            node.made_by = None
            if self._holds(event.path) and not self._holds(event.other):  # it arrives whole
                change.names |= {(node, name): child for name, child in node.children.items()}
                is_durable = node.synced == node.data
                change.data[node] = node.data = Data(node.version, _ALL)
                change.synced[node] = node.data if is_durable else node.synced

    def _keep(self, change: Change) -> None:
        event, actor = change.event, change.actor
        is_source = event.kind == "rename" and self._holds(event.other)
        is_above = event.kind == "sync" and (not event.path or self.folder.is_relative_to(event.path))
        if not (self._holds(event.path) or is_source or is_above):
            if self.steps and event.kind in ("write", "rename"):
                self.written_elsewhere.add(event.path)
            return
        burst = self._bursts.get(actor)
        if burst and not (event.kind.startswith("write") and burst[0].data.keys() == change.data.keys()):
            self._end_burst(actor)
        if event.kind.startswith("write"):
            self._bursts.setdefault(actor, []).append(change)
        elif event.kind not in ("reopen", "update"):
            self.changes.append(change)

    def _end_burst(self, actor: Actor) -> None:
        """However many writes it had, two states stand for them: part of it, and all."""
        if not (burst := self._bursts.pop(actor, None)):
            return
        first, last = burst[0], burst[-1]
        ((node, whole),) = last.data.items()
        before = first.data[node].under or Data()
        start = before.size if before.size < whole.size and not _overwrites(whole) else 0
        sizes = [size for each in burst if start < (size := each.data[node].size) < whole.size]
        if sizes := sizes or list(range(start // PAGE * PAGE + PAGE, whole.size, PAGE)):
            part = Data(whole.version, sizes[len(sizes) // 2], None if start else before)
            self.changes.append(replace(first, data={node: part}, unfinished=True))
        last.data[node] = whole._replace(under=None)
        self.changes.append(last)
        self._latest[whole.version or node.version] = last, node

    def _copy_what_is_left(self, scratch: Path) -> None:
        used = {
            data.version for change in self.changes for data in change.data.values()
        } | self._latest.keys()
        for number, (path, node) in enumerate(_walk(self._top, "")):
            if node.version in used and not node.is_folder and not node.target and Path(path).is_file():
                node.version.source = shutil.copyfile(path, scratch / f"last-{number}")
        for change in self.changes:
            for node, data in change.data.items():
                if data.version and not data.version.source and not (node.is_folder or node.target):
                    raise NoAnswer(
                        f"What the job wrote to {change.event.path} was gone before we could copy it."
                    )

    def _add_unseen_writes(self) -> None:
        """A shell's `>` writes through a copy of the descriptor. They are taken to follow at once."""
        for version, (change, node) in self._latest.items():
            size = version.source.stat().st_size if version.source else 0
            is_emptied = change.event.kind in ("create", "truncate")
            if size and size != (0 if is_emptied else change.data.get(node, node.data).size):
                event = change.event._replace(kind="write")
                data = {node: Data(version, size)}
                self.changes.append(
                    Change(event, change.actor, change.rank, change.clock, change.step, data=data)
                )


_CHANGING = {
    *("create", "truncate", "reopen", "update", "write", "write in place", "sync"),
    *("mkdir", "symlink", "link", "rename", "remove"),
}


def _overwrites(data: Data) -> bool:
    return bool(data.version and data.version.begun_by and data.version.begun_by.event.kind == "update")


def _walk(node: Node, path: str, deep: bool = True) -> Iterator[tuple[str, Node]]:
    yield path, node
    for name, child in node.children.items() if deep else ():
        yield from _walk(child, f"{path}/{name}")
