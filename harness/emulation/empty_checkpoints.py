"""On shapes alone, a checkpoint has no data. Only such a run can load it, and it replaces no real one."""

import functools
import io
import os
import pickle
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch

from harness._torch import cuda
from harness._torch.patches import cuda as patches
from harness.emulation.imports import after_import
from harness.emulation.runtime import native
from harness.emulation.unsupported import say_once

_MARK = b"This file is from mesh-harness --shapes-only, and holds no data.\n"
_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp", ".tar"}
_COMPANIONS = ("*.json", ".metadata", "latest*")  # they say what a checkpoint beside them holds

is_on = False
began = 0.0  # the run


def _is_real(path: Path) -> bool:
    if path.suffix not in _SUFFIXES and not (zipfile.is_zipfile(path) and b"data.pkl" in _head(path)):
        return False
    return bool(head := _head(path)) and not head.startswith(_MARK)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _protect(name: Any, with_folders: bool = False) -> None:
    """Refuses to change a real checkpoint from before this run."""
    if not isinstance(name, str | bytes | os.PathLike):
        return
    path = Path(os.fsdecode(name))
    if path.is_dir():
        suspects = list(path.rglob("*")) if with_folders else []
    elif path.is_file() and path.stat().st_mtime < began and any(map(path.match, _COMPANIONS)):
        suspects = [*path.parent.glob("*"), *path.parent.glob("*/*")]
    else:
        suspects = [path]
    old = [each for each in suspects if each.is_file() and each.stat().st_mtime < began]
    if real := next(filter(_is_real, old), None):
        raise RuntimeError(
            f"On shapes alone, this would change {path} and harm the real checkpoint {real}. "
            "Give the job another output folder."
        )


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not is_on:
        return
    if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        _protect(args[0])
    elif event in ("os.remove", "os.truncate", "shutil.rmtree"):
        _protect(args[0], with_folders=True)
    elif event == "os.rename":
        _protect(args[0], with_folders=True)
        _protect(args[1], with_folders=True)


class _Pickler(pickle.Pickler):
    has_dropped_data = False

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
            return None
        storage, dtype = cuda.untyped(value), getattr(value, "dtype", None)
        if native.is_made_up(storage) or native.is_large(storage.nbytes(), dtype or torch.uint8):
            self.has_dropped_data, content = True, None
        else:
            content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu()).numpy().tobytes()
        return storage.nbytes(), str(storage.device), dtype, content


class _Unpickler(pickle.Unpickler):
    location: Any = None
    weights_only = True

    def find_class(self, module: str, name: str) -> Any:
        if self.weights_only and not cuda.may_be_loaded(f"{module}.{name}"):
            raise pickle.UnpicklingError(
                f"Weights only load failed: {module}.{name} is not an allowed global."
            )
        return super().find_class(module, name)

    def persistent_load(self, description: Any) -> Any:
        size, device, dtype, content = description
        device = self.location if isinstance(self.location, str | torch.device) else device
        data = torch.empty(size, dtype=torch.uint8, device=device)
        if content is None:
            native.make_up(data)
        elif content:
            data.copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
        return cuda.typed(data.untyped_storage(), dtype) if dtype else data.untyped_storage()


def _write(data: bytes, target: Any) -> None:
    say_once("On shapes alone, checkpoints are written without their data, and no real run can load them.")
    if isinstance(target, str | os.PathLike):
        Path(target).write_bytes(_MARK + data)
    else:
        target.write(_MARK + data)


def _saving(save: Any) -> Any:
    @functools.wraps(save)
    def save_shapes(obj: Any, f: Any, *args: Any, **options: Any) -> None:
        if is_on and not isinstance(obj, torch.storage.TypedStorage | torch.UntypedStorage):
            (pickler := _Pickler(data := io.BytesIO())).dump(obj)
            if pickler.has_dropped_data or not isinstance(f, io.BytesIO):
                return _write(data.getvalue(), f)
        save(obj, f, *args, **options)

    return save_shapes


def _loading(load: Any) -> Any:
    @functools.wraps(load)
    def load_shapes(f: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
        if is_on and isinstance(f, str | os.PathLike):
            if not zipfile.is_zipfile(f):
                with Path(f).open("rb") as file:
                    return load_shapes(file, map_location, *args, **options)
            options["mmap"] = True  # its pages are then never read
        elif is_on:
            start = f.tell()
            if f.read(len(_MARK)) == _MARK:
                return _load_empty(f, map_location, options.get("weights_only"))
            f.seek(start)
        return load(f, map_location, *args, **options)

    return load_shapes


def _load_empty(file: Any, location: Any, weights_only: bool | None) -> Any:
    unpickler = _Unpickler(io.BytesIO(file.read()))
    unpickler.location, unpickler.weights_only = location, weights_only is not False
    return unpickler.load()


def _change_safetensors(module: Any) -> None:
    save_file = module.save_file

    @functools.wraps(save_file)
    def save_shapes(tensors: dict[str, torch.Tensor], filename: Any, *args: Any, **options: Any) -> None:
        if is_on:
            _write(b"", filename)
        else:
            save_file(tensors, filename, *args, **options)

    module.save_file = save_shapes


def install() -> None:
    patches.SAVE.wrap(_saving)
    patches.LOAD.wrap(_loading)
    after_import("safetensors.torch", _change_safetensors)
    sys.addaudithook(_audit)
