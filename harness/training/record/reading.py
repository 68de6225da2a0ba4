"""Reads a record, and refuses one that is not whole."""

import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from harness.training.pieces import Array, Key, Piece, join
from harness.training.record import folder


@dataclass
class Update:
    """One optimizer's part of a step, over all ranks."""

    record: str
    is_first_of_step: bool
    tensors: dict[Key, Array] = field(default_factory=dict)
    dtypes: dict[Key, str] = field(default_factory=dict)
    others: dict[Key, dict[Any, Array]] = field(default_factory=dict)
    """The whole tensor as it is with a rank's own piece, where that differs from a lower rank's."""
    unequal: dict[Key, list[int]] = field(default_factory=dict)
    """The replicas that kept only a checksum, where that differs."""
    facts: dict[int, dict[str, Any]] = field(default_factory=dict)

    def on(self, rank: int | None, key: Key) -> Array:
        return self.others[key][rank] if rank in self.others.get(key, ()) else self.tensors[key]

    def settings_beside(self, other: "Update") -> Iterator[tuple[str, int, dict[str, Any], dict[str, Any]]]:
        """Each pair of groups that a parameter is in, here and there, with that parameter and its rank."""
        ours, theirs, seen = self._settings(), other._settings(), set()
        for name in (name for name in ours if name in theirs):
            for rank in sorted({*ours[name], *theirs[name]}):
                a, b = (each.get(rank) or each[min(each)] for each in (ours[name], theirs[name]))
                if (id(a), id(b)) not in seen:
                    seen.add((id(a), id(b)))
                    yield name, rank, a, b

    def _settings(self) -> dict[str, dict[int, dict[str, Any]]]:
        found: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
        for rank, facts in self.facts.items():
            for name, group in facts["groups"].items():
                found[name][rank] = facts["settings"][group]
        return found

    def total(self, name: str) -> int:
        return int(sum(facts[name] for facts in self.facts.values()) % 2**64)

    @property
    def epsilon(self) -> float:
        return float(max(facts["epsilon"] for facts in self.facts.values()))


class Record:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.name = Path(path), os.fspath(path)
        manifest = self._manifest()
        self._files: dict[int, dict[int, dict[int, Path]]] = defaultdict(lambda: defaultdict(dict))
        try:
            self.ranks, self.backend, self.limit = manifest["ranks"], manifest["backend"], manifest["limit"]
            for name, due in manifest["files"].items():
                if not (numbers := folder.STEP_FILE.fullmatch(name)):
                    raise self._damaged(f"{folder.MANIFEST} lists {name!r}, which is not a step's file")
                self._verify(name, due["size"], due["checksum"])
                step, optimizer, rank = map(int, numbers.groups())
                self._files[step][optimizer][rank] = self.path / name
        except (KeyError, TypeError, AttributeError):
            raise self._damaged(f"{folder.MANIFEST} lacks some of its fields") from None
        self.steps = max(self._files, default=0)

    def _manifest(self) -> dict[str, Any]:
        if not self.path.is_dir():
            raise ValueError(f"{self.name} is not a record: there is no such folder.")
        if (manifest := folder.read_manifest(self.path)) is None:
            if any(folder.STEP_FILE.fullmatch(file.name) for file in self.path.iterdir()):
                raise self._damaged(f"{folder.MANIFEST} is missing or cannot be read")
            raise ValueError(f"{self.name} is not a record: it has no {folder.MANIFEST} of one.")
        if manifest.get("version") != folder.VERSION:
            raise ValueError(
                f"The record {self.name} has format version {manifest.get('version')!r}, and this "
                f"mesh-harness reads version {folder.VERSION}. Record it again."
            )
        if manifest.get("checksum") != folder.checksum_of(manifest):
            raise self._damaged(f"{folder.MANIFEST} does not match its checksum")
        if not manifest.get("finished"):
            raise ValueError(f"The record {self.name} is cut short: its run failed, or has not finished.")
        return manifest

    def _damaged(self, how: str) -> ValueError:
        return ValueError(f"The record {self.name} is damaged: {how}.")

    def _verify(self, name: str, size: int, checksum: int) -> None:
        if not (file := self.path / name).is_file():
            raise self._damaged(f"{name} is missing")
        if (found := file.stat().st_size) != size:
            raise self._damaged(f"{name} has {found} bytes, not {size}")
        so_far = 0
        with file.open("rb") as stream:
            while block := stream.read(2**22):
                so_far = zlib.crc32(block, so_far)
        if so_far != checksum:
            raise self._damaged(f"{name} does not match its checksum")

    def optimizers(self, step: int) -> list[int]:
        return sorted(self._files[step])

    def update(self, step: int, optimizer: int) -> Update:
        update = Update(self.name, optimizer == min(self._files[step]))
        held: dict[Key, dict[int, tuple[Piece | None, Any, int]]] = defaultdict(dict)
        try:
            for rank, path in sorted(self._files[step][optimizer].items()):
                with safe_open(path, "numpy") as file:
                    update.facts[rank], stored = json.loads(file.metadata()["step"]), set(file.keys())
                    for each in update.facts[rank].pop("pieces"):
                        key = Key(each["kind"], each["name"])
                        box, block = (tuple(map(tuple, each[name])) for name in ("box", "block"))
                        place = tuple(each["shape"]), box, tuple(each["term"]), block
                        values = file.get_tensor(folder.entry(key)) if folder.entry(key) in stored else None
                        piece = None if values is None else Piece(values, each["dtype"], *place)
                        held[key][rank] = piece, place, each["checksum"]
            for key in list(held):
                _put_together(update, key, held.pop(key))
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise self._damaged(f"step {step} cannot be read ({error!r})") from None
        return update


def _put_together(update: Update, key: Key, held: dict[int, tuple[Piece | None, Any, int]]) -> None:
    pieces = {rank: piece for rank, (piece, _, _) in held.items() if piece}
    kept = {(place, checksum) for piece, place, checksum in held.values() if piece}
    if unequal := [rank for rank, (_, place, checksum) in held.items() if (place, checksum) not in kept]:
        update.unequal[key] = unequal
    if not pieces:
        return
    _, update.dtypes[key], shape, *_ = next(iter(pieces.values()))
    update.tensors[key] = join([piece for piece in pieces.values() if piece.shape == shape])
    first: dict[Any, int] = {}
    for rank, piece in pieces.items():
        _, place, checksum = held[rank]
        if first.setdefault(place, checksum) != checksum or piece.shape != shape:
            alike = [other for other in pieces.values() if other.shape == piece.shape]
            update.others.setdefault(key, {})[rank] = join([piece, *alike])
