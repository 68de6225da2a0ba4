"""What a restart learnt of the folder. From any state that agrees on all that, it would do the same."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from harness.crash.states import FOLDER, Link, Tree
from harness.files.events import Event


class Footprint(NamedTuple):
    there: frozenset[str]  # whether it exists
    folders: frozenset[str]  # whether it is a folder
    entries: frozenset[str]  # that, and a file's contents
    listed: frozenset[str]
    moved: frozenset[str]  # all that is below it
    replaced: frozenset[str]  # except these, which it had overwritten before

    def view(self, tree: Tree) -> frozenset[object]:
        seen: set[object] = set()
        for path, entry in tree.items():
            is_moved = _is_below(path, self.moved) and path not in self.replaced
            if path in self.entries or isinstance(entry, Link) or is_moved:
                seen.add((path, entry))  # a link is followed unseen
            elif path in self.there or path.rpartition("/")[0] in self.listed:
                seen.add((path, entry == FOLDER))
            elif path in self.folders and entry == FOLDER:
                seen.add((path, True))
        return frozenset(seen)


def _is_below(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(f"{folder}/") for folder in folders)


def trace(events: Iterable[Event], folder: PurePath) -> tuple[Footprint, list[str]]:
    """Also gives the files that it read and had not written, wherever they are."""
    there, folders, entries, listed, moved, replaced = sets = [set[str]() for _ in Footprint._fields]
    own: set[str] = set()
    read: dict[str, None] = {}
    for event in events:
        path, parent = event.path, event.path.rpartition("/")[0]
        if event.kind == "rename" and event.other not in own:
            replaced |= {
                each for each in own if _is_below(each, [event.other]) and not _is_below(each, moved)
            }
            moved.add(event.other)
        if path in own:
            continue
        match event.kind:
            case "read" | "update":
                entries.add(path)
                read[path] = None
            case "check" | "native check":  # it may have looked at the size
                entries.add(path)
            case "list" | "remove" | "failed":
                there |= {path, event.other}
                listed.add(path)
            case "create" | "truncate" | "reopen":
                (there if event.number else folders).add(path)
                entries |= {path} if event.other == "updates" else set()
                own |= set() if event.other else {path}
            case "rename":
                folders.add(path)
                listed.add(path)
                own |= {path} if event.other in own else set()
            case "mkdir" | "mkdir again" | "link" | "symlink":
                there.add(path)
                entries |= {event.other} if event.kind == "link" else set()
            case _:
                continue
        there.add(parent)
    inside = [frozenset(path for path in paths if _is_below(path, [str(folder)])) for paths in sets]
    return Footprint(*inside), list(read)
