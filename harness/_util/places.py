"""Places in code as a user names them: `FILE` or `FILE:LINE`, where FILE is any tail of the path."""

import os
from collections.abc import Iterable
from pathlib import PurePath


def parse(place: str) -> tuple[str, int | None]:
    file, colon, line = place.rpartition(":")
    if not colon:
        file = place
    if not file.strip() or (colon and not (line.isdecimal() and int(line))):
        raise ValueError(f"a place must be FILE or FILE:LINE, not {place!r}")
    return os.path.normpath(file), int(line) if colon else None


def matches(places: Iterable[str], file: str, line: int) -> bool:
    path = PurePath(os.path.realpath(file)).parts, PurePath(file).parts
    for named, number in map(parse, places):
        tails = PurePath(named).parts, PurePath(os.path.realpath(named)).parts
        if number in (None, line) and any(each[-len(tail) :] == tail for each in path for tail in tails):
            return True
    return False
