"""Finds this machine's GPUs without starting CUDA in the caller, and lends them to one run at a time."""

import contextlib
import fcntl
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from harness._util import clock, timing

_LOOK = """
import json, torch
assert torch.version.cuda, f"torch {torch.__version__} was built without CUDA"
assert torch.distributed.is_nccl_available(), f"torch {torch.__version__} was built without NCCL"
torch.ones(1, device="cuda").add(1).item()
nccl = ".".join(map(str, torch.cuda.nccl.version()))
versions = f"CUDA {torch.version.cuda}, NCCL {nccl}"
print(json.dumps([torch.cuda.device_count(), torch.cuda.get_device_name(), versions]))
"""


class Gpus(NamedTuple):
    usable: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    model: str = ""
    versions: str = ""
    problem: str | None = None  # why an NVIDIA device that is there cannot be used


def visible(setting: str | None, count: int) -> tuple[str, ...]:
    """Names for the `count` devices that torch sees under this CUDA_VISIBLE_DEVICES."""
    names = [str(index) for index in range(count)] if setting is None else setting.split(",")
    return tuple(name.strip() for name in names[:count])


def find() -> Gpus:
    return _find(os.environ.get("CUDA_VISIBLE_DEVICES"))


def has_nvidia_device() -> bool:
    """By its driver's files, or on the bus if the driver is what is broken."""
    if any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists():
        return True
    return any(
        vendor.read_text().strip() == "0x10de" and vendor.with_name("class").read_text().startswith("0x03")
        for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
    )


@functools.cache
def _find(setting: str | None) -> Gpus:
    if setting in ("", "-1") or not has_nvidia_device():
        return Gpus()
    try:
        look = subprocess.run(
            [sys.executable, "-c", _LOOK], capture_output=True, text=True, timeout=timing.CUDA_START
        )
    except subprocess.TimeoutExpired:
        return Gpus(problem=f"CUDA did not start within {timing.CUDA_START:g} s")
    if look.returncode:
        errors = [line for line in look.stderr.splitlines() if "Error: " in line]
        return Gpus(
            problem=errors[-1].partition("Error: ")[2] if errors else f"exit status {look.returncode}"
        )
    count, model, versions = json.loads(look.stdout.splitlines()[-1])
    return Gpus(visible(setting, count), model, versions)


@contextlib.contextmanager
def borrowed(devices: Sequence[str], count: int) -> Iterator[list[str]]:
    """Wait for `count` devices that no other run of this user's has, such as another xdist worker's.

    They are held by file locks, which the kernel drops if this process is killed.
    """
    with contextlib.ExitStack() as locks:
        held: list[str] = []
        folder = _lock_folder()
        files = {name: locks.enter_context((folder / f"gpu-{quote(name, '')}").open("a")) for name in devices}
        with (folder / "queue").open("a") as queue:  # one gatherer at a time, or two could each hold half
            fcntl.flock(queue, fcntl.LOCK_EX)
            while len(held) < count:
                for name in [name for name in devices if name not in held]:
                    with contextlib.suppress(BlockingIOError):
                        if len(held) < count:
                            fcntl.flock(files[name], fcntl.LOCK_EX | fcntl.LOCK_NB)
                            held.append(name)
                clock.sleep(timing.POLL if len(held) < count else 0)
        yield [name for name in devices if name in held]


def _lock_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"mesh-harness-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user; remove it, or set TMPDIR")
    return folder
