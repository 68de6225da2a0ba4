"""Reads a record, and refuses one that is not whole."""

import json
import os
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from harness.training.keys import GRADIENT, Key
from harness.training.pieces import Piece
from harness.training.record import folder, version1
from harness.training.update import Update

_Held = tuple[Piece | None, Any, int]  # with its place and checksum. A replica may have kept only those.


class Record:
    def __init__(self, path: str | os.PathLike[str], name: str = "") -> None:
        self.path, self.name = Path(path), name or os.fspath(path)
        manifest, self._was_killed = self._manifest(), False
        steps: dict[int, dict[int, dict[int, Path]]] = defaultdict(lambda: defaultdict(dict))
        try:
            self.backend, self.limit, self._version = (
                manifest["backend"],
                manifest["limit"],
                manifest["version"],
            )
            self.is_whole_run: bool | None = manifest.get("whole_run")  # version 1 does not say
            for file, due in manifest["files"].items():
                if not (numbers := folder.STEP_FILE.fullmatch(file)):
                    raise self._damaged(f"{folder.MANIFEST} lists {file!r}, which is not a step's file")
                self._verify(file, due["size"], due["checksum"])
                step, optimizer, rank = map(int, numbers.groups())
                steps[step][optimizer][rank] = self.path / file
            self._ranks: int = manifest["ranks"]
        except (KeyError, TypeError, AttributeError):
            raise self._damaged(f"{folder.MANIFEST} lacks some of its fields") from None
        self._steps = [steps[step] for step in sorted(steps)]  # of each: by optimizer and rank, a file
        self._names = version1.Names()
        if self._version == 1 and self._steps and self._is_dummy(self.updates(1, as_one=True)[0]):
            del self._steps[0]

    def _is_dummy(self, update: Update) -> bool:
        """Version 1 counted the step by which torch's `get_state_dict` makes an optimizer's state."""
        gradients = update.of(GRADIENT).values()
        return not update.total("calls") and bool(gradients) and not any(each.any() for each in gradients)

    @property
    def steps(self) -> int:
        return len(self._steps)

    def keep_finished_steps(self) -> None:
        """Of a run that may have been killed: leave out what only some of its ranks got to."""
        self._was_killed = True
        stepping = {rank for step in self._steps for files in step.values() for rank in files}
        ranks = len(stepping) if self.steps > 1 else self._ranks
        while self._steps:
            self._steps[-1] = {key: files for key, files in self._steps[-1].items() if len(files) >= ranks}
            if self._steps[-1]:
                break
            self._steps.pop()

    def _manifest(self) -> dict[str, Any]:
        if not self.path.is_dir():
            raise ValueError(f"{self.name} is not a record: there is no such folder.")
        if (manifest := folder.read_manifest(self.path)) is None:
            if any(folder.STEP_FILE.fullmatch(file.name) for file in self.path.iterdir()):
                raise self._damaged(f"{folder.MANIFEST} is missing or cannot be read")
            raise ValueError(f"{self.name} is not a record: it has no {folder.MANIFEST} of one.")
        if manifest.get("version") not in (1, folder.VERSION):
            raise ValueError(
                f"The record {self.name} has format version {manifest.get('version')!r}, and this "
                f"mesh-harness reads versions 1 and {folder.VERSION}. Upgrade it, or record the run again."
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

    def updates(self, step: int, as_one: bool = False) -> list[Update]:
        """An optimizer that follows no backward pass of its own goes with the one before it."""
        rounds: list[list[tuple[int, dict[str, Any], dict[Key, _Held]]]] = []
        try:
            for _, files in sorted(self._steps[step - 1].items()):
                read = [(rank, *self._read(path)) for rank, path in sorted(files.items())]
                if not rounds or (not as_one and any(facts["calls"] for _, facts, _ in read)):
                    rounds.append([])
                rounds[-1] += read
            may_lack = self._was_killed and step == self.steps
            return [
                _merge(Update(self.name, is_first_of_step=each is rounds[0], may_lack=may_lack), each)
                for each in rounds
            ]
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise self._damaged(f"step {step} cannot be read ({error!r})") from None

    def _read(self, path: Path) -> tuple[dict[str, Any], dict[Key, _Held]]:
        with safe_open(path, "numpy") as file:
            facts, stored, held = json.loads(file.metadata()["step"]), set(file.keys()), {}
            for each in facts.pop("pieces"):
                key = Key(each["kind"], each["name"])
                box, block = (tuple(map(tuple, each[name])) for name in ("box", "block"))
                place = tuple(each["shape"]), box, tuple(each["term"]), block
                values = file.get_tensor(folder.entry(key)) if folder.entry(key) in stored else None
                held[key] = (
                    None if values is None else Piece(values, each["dtype"], *place),
                    place,
                    each["checksum"],
                )
        if self._version == 1:
            names = self._names.renew([key.name for key in held])
            held = {Key(kind, names[name]): each for (kind, name), each in held.items()}
            facts = version1.renew_facts(facts, names)
        return facts, held


def _merge(update: Update, files: list[tuple[int, dict[str, Any], dict[Key, _Held]]]) -> Update:
    by_key: dict[Key, dict[int, _Held]] = defaultdict(dict)
    for rank, facts, held in files:
        update.facts.setdefault(rank, facts)
        update.non_smooth.update(facts["non_smooth"])
        for name, group in facts["groups"].items():
            update.settings[name][rank] = facts["settings"][group]
            update.epsilons[name] = max(update.epsilons[name], facts["epsilons"][name])
        for key, each in held.items():
            if rank not in by_key[key] or key.name in facts["groups"]:  # as its own optimizer found it
                by_key[key][rank] = each
    if update.most("is_stage"):  # each stage works on what the others have rounded
        update.epsilons.update(dict.fromkeys(update.epsilons, max(update.epsilons.values(), default=0)))
    for key, by_rank in by_key.items():
        kept = {(place, checksum): piece for piece, place, checksum in by_rank.values() if piece}
        pieces = {rank: kept.get((place, checksum)) for rank, (_, place, checksum) in by_rank.items()}
        if unequal := [rank for rank, piece in pieces.items() if not piece]:
            update.unequal[key] = unequal
        if kept:
            update.add(key, {rank: piece for rank, piece in pieces.items() if piece})
    return update
