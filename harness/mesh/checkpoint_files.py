"""Finds the missing or truncated files of a sharded checkpoint, before anything is loaded from it."""

from pathlib import Path

from torch.distributed.checkpoint import FileSystemReader


def find_damage(folder: Path) -> str | None:
    """What is wrong with the files that torch.distributed.checkpoint wrote, if anything."""
    if not (folder / ".metadata").is_file():
        return ".metadata is missing, as it is when a save did not finish"
    try:
        items = FileSystemReader(folder).read_metadata().storage_data.values()
    except Exception as error:  # unpickling can raise nearly anything
        return f".metadata cannot be read ({type(error).__name__}: {error})"
    needed: dict[str, int] = {}
    for item in items:
        needed[item.relative_path] = max(needed.get(item.relative_path, 0), item.offset + item.length)
    for name, size in sorted(needed.items()):
        if not (folder / name).is_file():
            return f"{name} is missing"
        if (found := (folder / name).stat().st_size) < size:
            return f"{name} is truncated: it has {found} of {size} bytes"
    return None
