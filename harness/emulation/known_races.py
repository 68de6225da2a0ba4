"""The races in libraries that their users cannot fix. Each is reported once, as a warning."""

from importlib import metadata
from pathlib import PurePath
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from harness._util.frames import Site
from harness.emulation.runtime import Access


class KnownRace(NamedTuple):
    library: str
    packages: tuple[str, ...]
    versions: str
    makers: tuple[tuple[str, str], ...]  # the end of a file's path and a function, which make the stream
    cause: str


KNOWN = (
    # Read in 2.6.6: `with torch.cuda.stream(torch.cuda.Stream())` has no wait before it or after it,
    # although the note on CUDA graphs that it cites has both.
    KnownRace(
        "Lightning",
        ("lightning", "pytorch-lightning", "lightning-fabric"),
        ">=2.1",
        (("strategies/ddp.py", "_setup_model"), ("strategies/ddp.py", "setup_module")),
        "Lightning builds DistributedDataParallel on a side stream, and waits neither before nor after.",
    ),
)


def _is_installed(race: KnownRace) -> bool:
    found = (each for name in race.packages for each in metadata.distributions(name=name))
    return any(SpecifierSet(race.versions).contains(each.version, prereleases=True) for each in found)


def find(earlier: Access, later: Access) -> tuple[KnownRace, Site] | None:
    """With the library's line. One side must be inside the function that is at fault."""
    for access in earlier, later:
        if not access.line.library:
            continue
        code, line = access.line.library
        for race in KNOWN:
            path = PurePath(code.co_filename)
            if any(path.match(file) and code.co_name == name for file, name in race.makers):
                return (race, ((code.co_filename, line, code.co_name),)) if _is_installed(race) else None
    return None
