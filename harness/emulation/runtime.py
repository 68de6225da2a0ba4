"""The compiled module, and the listener that hears what it finds."""

import ctypes
import os
import sys
from enum import IntEnum
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch

from harness.emulation import build


def _load() -> Any:
    ctypes.CDLL(str(build.library()), os.RTLD_GLOBAL)  # for the symbols that stop real CUDA launches
    spec = spec_from_file_location(build.NAME, build.library())
    assert spec and spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


native = _load()


class Author(IntEnum):
    """Whose code a file is. sites.h has the same order."""

    USER = 0
    LIBRARY = 1
    TORCH = 2
    PARALLELISM = 3  # the parts of torch that manage streams and collectives for the user
    WRAPPER = 4  # it only passes a call on, so the call counts as its caller's
    OBSERVER = 5  # what it reads or waits for must not hide the program's own races
    START = 6  # of the rank: what lies below it on the stack is not the program's


class Line(NamedTuple):
    code: CodeType | None  # the user's innermost frame, or failing that a library's
    number: int
    by_torch: bool  # torch's code made the call, on that line's behalf
    by_parallelism: bool

    def __str__(self) -> str:
        if self.code is None:
            return "an unknown line"
        return f"{self.code.co_filename.removeprefix(f'{Path.cwd()}{os.sep}')}:{self.number}"


class StreamOwner(NamedTuple):
    """What a stream other than the default one is for."""

    made_at: Line | None = None
    group: str | None = None  # such as `world [0, 1]`, for a communicator's


class Access(NamedTuple):
    op: str
    writes: bool
    freed: bool  # the tensor is gone, and its memory may have been given to the other access's
    stream: torch.Stream | None  # None for the host
    owner: StreamOwner
    line: Line


class Collective(NamedTuple):
    op: str
    group: str
    line: Line


class Listener:
    def author_of(self, file: str) -> Author:
        return Author.TORCH if Path(file).is_relative_to(Path(torch.__file__).parent) else Author.USER

    def name_group(self, description: str, members: list[int]) -> str:
        return f"{description} {members}"

    def race(self, earlier: Access, later: Access) -> None: ...

    def hazard(self, first_use: Collective, in_flight: Collective) -> None:
        """NCCL would connect a communicator while another's kernel may be running."""

    def remark(self, text: str) -> None:
        print(text, file=sys.stderr)


listener = Listener()
stream_owners: dict[int, StreamOwner] = {}


def current_line() -> Line:
    return Line(*native.site())
