"""Words a race on files, and says whose it is."""

import re
from pathlib import Path

from harness._util.frames import Origin, Site, origin, show_site, users_frames
from harness.files.order import Rank
from harness.files.races import Access, Kind, Race

_CACHE = re.compile(
    r"/(\.cache|\.triton|\.nv|\.hypothesis|\.pytest_cache|\.coverage[^/]*|torchinductor_[^/]*|[^/]*\.lock)(/|$)"
)
_NODES_COPY = re.compile(r"/\.mesh-harness-nodes/\d+/copy")
VERBS = {
    **dict.fromkeys(("create", "truncate", "reopen", "update", "write", "write in place"), "writes"),
    **dict.fromkeys(("mkdir", "mkdir again", "link", "symlink"), "makes"),
    **{"read": "reads", "list": "lists", "check": "looks for", "remove": "removes", "rename": "renames"},
    "sync": "syncs",
}
_BARRIER = (
    "Put dist.barrier() between the two, on every rank. A NCCL call that is only queued orders nothing."
)
_WORDS = {
    Kind.READ_AND_WRITE: ("one rank reads {} while another may be writing it.", _BARRIER),
    Kind.TWO_WRITERS: (
        "two ranks write {}, and nothing orders them.",
        "Let one rank write it, or give each rank a file of its own.",
    ),
    Kind.MADE: (
        "one rank needs {} before another is sure to have made it.",
        _BARRIER,
    ),
    Kind.REMOVED: ("one rank removes {} while another may be using it.", _BARRIER),
    Kind.CHECK_THEN_MKDIR: (
        "two ranks may both find that {} is missing, and the second mkdir then fails.",
        "Call os.makedirs(path, exist_ok=True), with no check before it.",
    ),
}


def shown(path: str) -> str:
    """As the program knows it."""
    whole = Path(_NODES_COPY.sub("", path))
    return str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)


def lines_of(stack: Site) -> Site:
    """The user's line, after the line of a library that acts for it."""
    library = [frame for frame in stack if origin(frame[0]) in (Origin.USER, Origin.LIBRARY)][:1]
    users = users_frames([frame for frame in stack if origin(frame[0]) is not Origin.STDLIB] or stack)
    return tuple(dict.fromkeys([*library, *users[:1]]))


def is_a_cache(path: str) -> bool:
    return bool(_CACHE.search(path))


def is_in_a_librarys_cache(race: Race) -> bool:
    """Those are written to be shared."""
    callers = [
        next((origin(file) for file, _, _ in side.stack if origin(file) is not Origin.STDLIB), None)
        for side in (race.earlier, race.later)
    ]
    return Origin.USER not in callers and is_a_cache(race.later.event.path)


def _side(access: Access, rank: Rank) -> list[str]:
    event = access.event
    what = shown(event.path)
    if event.kind == "rename":
        what = f"{shown(event.other)} to {what}"
    where = ", in a thread or a child process" if access.actor.background else ""
    lines = show_site(lines_of(access.stack)) or ["at a line that is not known"]
    return [f"  rank {rank.number} {VERBS[event.kind]} {what}{where}", *(f"      {line}" for line in lines)]


def words(race: Race, ranks: tuple[Rank, Rank]) -> tuple[str, str]:
    """The headline, and the rest."""
    what, fix = _WORDS[race.kind]
    if race.kind is Kind.MADE and race.earlier.event.kind == "mkdir":
        fix = "Have every rank make the folder, with exist_ok=True, or put dist.barrier() between the two."
    path = min(race.earlier.event.path, race.later.event.path, key=len)
    renames = [side.event for side in (race.earlier, race.later) if side.event.kind == "rename"]
    if race.kind is Kind.REMOVED and renames:
        what, path = what.replace("removes", "renames"), renames[-1].other
        fix += " If each rank writes it, give each a temporary name of its own."
    sides = [*_side(race.earlier, ranks[0]), *_side(race.later, ranks[1])]
    return what.format(shown(path)), "\n".join([*sides, "", fix])
