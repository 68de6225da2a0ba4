"""Which frames are the user's, and how a place is written."""

import functools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from enum import Enum, auto
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from types import FrameType

Frame = tuple[str, int, str]  # file, line, function
Site = tuple[Frame, ...]  # innermost first

_MOST_FRAMES = 12
HARNESS = Path(sys.modules[__name__.partition(".")[0]].__path__[0])
_STDLIB = Path(sysconfig.get_path("stdlib"))
_TORCH = find_spec("torch")  # which may be a source checkout, outside site-packages
_PLUMBING = {"_pytest", "pytest", "pluggy", "hypothesis", "xdist", "execnet", "torch"}
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_TRACED_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_ANY_STDLIB = re.compile(r"/lib(64)?/python3\.\d+/")  # a dump may come from another machine


class Origin(Enum):
    USER = auto()
    LIBRARY = auto()
    PLUMBING = auto()  # torch, pytest and our own machinery
    STDLIB = auto()


class Role(Enum):
    """What a part of the harness is to the program that it runs. Unmarked parts are plumbing."""

    PROGRAM = auto()  # runs as a library's code would, so a report may name its lines
    OBSERVER = auto()  # looks at the program's tensors, which is no access of the program's
    RUNNER = auto()  # calls the program, and is cut from the top of its tracebacks
    NATIVE = auto()  # stands for native code, which on a GPU would have no frames
    SILENT = auto()  # wraps what any thread may call, and makes no collective itself
    JOINER = auto()  # waits for every thread that is not a daemon
    START = auto()  # the first frame of a rank: below it lies the fork server's stack


_marks: dict[Path, set[Role]] = {}


def mark(file: str, *roles: Role) -> None:
    """A module marks itself with its `__file__`, and so may be moved. An `__init__` marks its package."""
    path = Path(file)
    _marks.setdefault(path.parent if path.stem == "__init__" else path, set()).update(roles)
    roles_of.cache_clear()
    origin.cache_clear()


@functools.cache
def roles_of(file: str) -> frozenset[Role]:
    path = Path(file)
    return frozenset(role for place in (path, *path.parents) for role in _marks.get(place, ()))


@functools.cache
def is_ours(file: str) -> bool:
    return Path(file).is_relative_to(HARNESS)


@functools.cache
def origin(file: str) -> Origin:
    path = Path(file)
    if is_ours(file):
        return Origin.LIBRARY if Role.PROGRAM in roles_of(file) else Origin.PLUMBING
    if _TORCH and _TORCH.origin and path.is_relative_to(Path(_TORCH.origin).parent):
        return Origin.PLUMBING
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in ("site-packages", "dist-packages"):
            return Origin.PLUMBING if package in _PLUMBING else Origin.LIBRARY
    if path.is_relative_to(_STDLIB) or file.startswith("<frozen") or _ANY_STDLIB.search(file):
        return Origin.STDLIB
    return Origin.PLUMBING if path.parts[-2:] == ("bin", "pytest") else Origin.USER


def site_of(innermost: FrameType | None, lender: FrameType | None = None) -> Site:
    """The user's frames of a stack; failing that a library's; failing that any."""
    for wanted in Origin.USER, Origin.LIBRARY:
        if found := _frames_from(innermost, wanted) + _frames_from(lender, wanted):
            return found
    return _frames_from(innermost)


def users_frames(frames: Sequence[Frame]) -> Site:
    """`site_of`, for a stack that was written down."""
    for wanted in Origin.USER, Origin.LIBRARY:
        if found := [frame for frame in frames if origin(frame[0]) is wanted]:
            return tuple(found[:_MOST_FRAMES])
    return tuple(frames[:_MOST_FRAMES])


def caller_of_backward() -> FrameType | None:
    """On a GPU, backward runs on a thread of autograd's, which has none of the user's frames."""
    frames = sys._current_frames()
    try:
        return next((frames[t] for t in frames if frames[t].f_code.co_name == "_engine_run_backward"), None)
    finally:
        # A probe may hold this frame while this holds the probe's. On torch 2.7, collecting such a cycle
        # empties the gradients' DTensors. So no variable here may outlast the call with a frame in it.
        frames.clear()


def _frames_from(frame: FrameType | None, wanted: Origin | None = None) -> Site:
    found: list[Frame] = []
    while frame is not None and Role.START not in roles_of(file := frame.f_code.co_filename):
        if origin(file) is wanted or wanted is None:
            found.append((file, frame.f_lineno or 0, frame.f_code.co_name))
            if len(found) == _MOST_FRAMES:
                break
        frame = frame.f_back
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def parse_dump(dump: str) -> Site:
    """The frames that faulthandler wrote. The main thread comes last, down to the rank's start."""
    frames = _DUMPED_FRAME.findall(dump.encode().decode("unicode_escape", "replace"))
    own = takewhile(lambda frame: Role.START not in roles_of(frame[0]), frames)
    return tuple((file, int(line), function) for file, line, function in own)


def place_in_traceback(text: str) -> str:
    """The user's line at which it ends."""
    frames = [(file, int(line), function) for file, line, function in _TRACED_FRAME.findall(text)]
    return place(users_frames(frames[::-1]))


def show_dump(dump: str) -> list[str]:
    frames = parse_dump(dump)
    return show_site(
        tuple(each for each in frames if origin(each[0]) is Origin.USER) or frames[-_MOST_FRAMES:]
    )


def place(site: Site) -> str:
    """`train.py:52`, for the innermost frame."""
    if not site:
        return "an unknown line"
    file, line, _ = site[0]
    return f"{file.removeprefix(f'{Path.cwd()}{os.sep}')}:{line}"


def show_site(site: Site) -> list[str]:
    """A line for each frame, with its source."""
    places = [f"{place((frame,))} in {frame[2]}" for frame in site]
    width = max(map(len, places), default=0)
    return [
        f"{where:<{width}}    {linecache.getline(file, line).strip()}".rstrip()
        for where, (file, line, _) in zip(places, site, strict=True)
    ]
