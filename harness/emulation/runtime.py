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

from harness._util.frames import Site, place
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
    PARALLELISM = 2  # the parts of torch that manage streams and collectives for the user
    PLUMBING = 3  # the call counts as its caller's
    OBSERVER = 4  # what it reads or waits for must not hide the program's own races
    START = 5  # of the rank: what lies below it on the stack is not the program's


Place = tuple[CodeType, int]


class Line(NamedTuple):
    """The innermost frame of each author, up to the user's."""

    user: Place | None
    library: Place | None
    parallelism: Place | None
    in_backward: bool

    @property
    def frames(self) -> Site:
        """The user's first."""
        places = filter(None, (self.user, self.library, self.parallelism))
        return tuple((code.co_filename, number, code.co_name) for code, number in places)

    def __str__(self) -> str:
        return place(self.frames)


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
        return Author.PLUMBING if Path(file).is_relative_to(Path(torch.__file__).parent) else Author.USER

    def name_group(self, description: str, members: list[int]) -> str:
        return f"{description} {members}"

    def race(self, earlier: Access, later: Access) -> None: ...

    def hazard(self, first_use: Collective, in_flight: Collective) -> None:
        """NCCL would connect a communicator while another's kernel may be running."""

    def stray(self, device: int, line: Line) -> None:
        """This rank has used another rank's GPU."""

    def remark(self, text: str) -> None:
        print(text, file=sys.stderr)


listener = Listener()
stream_owners: dict[int, StreamOwner] = {}


def current_line() -> Line:
    return Line(*native.site())
