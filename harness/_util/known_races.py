"""The races in libraries that their users cannot fix. Each is reported once, as a warning."""

from collections.abc import Iterable
from importlib import metadata
from pathlib import PurePath
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from harness._util.errors import Finding, GpuWarning
from harness._util.frames import Frame, show_site


class KnownRace(NamedTuple):
    library: str
    packages: tuple[str, ...]
    versions: str
    places: tuple[tuple[str, str], ...]  # the end of a file's path, and the function that is at fault
    cause: str

    def finding(self, what: str, frame: Frame) -> Finding:
        detail = f"  {show_site((frame,))[0]}\n\n{self.cause} Your code cannot fix it, so it is no error."
        return Finding(GpuWarning, f"A known race in {self.library}", what, detail)


ON_STREAMS = (
    # Read in 2.6.6: `with torch.cuda.stream(torch.cuda.Stream())` has no wait before it or after it,
    # although the note on CUDA graphs that it cites has both.
    KnownRace(
        "Lightning",
        ("lightning", "pytorch-lightning", "lightning-fabric"),
        ">=2.1",
        (("strategies/ddp.py", "_setup_model"), ("strategies/ddp.py", "setup_module")),
        "Lightning builds DistributedDataParallel on a side stream, and waits neither before nor after.",
    ),
    # Read in 2.7.0 and 2.13.0: only a weight's write-back sets the flag on which `_unshard` waits.
    KnownRace(
        "FSDP1",
        ("torch",),
        ">=2.7",
        (("fsdp/_flat_param.py", "_writeback_tensor"),),
        "With use_orig_params, FSDP1 writes gradients back on a side stream, and does not wait for it.",
    ),
)
# Read in 0.32.1: neither `open(path, 'wb')` asks for the rank.
ON_FILES = (
    KnownRace(
        "Composer",
        ("mosaicml", "composer"),
        ">=0.32",
        (("composer/checkpoint/save.py", "save_resumption_state_to_disk"),),
        "Every rank of Composer writes the same resumption.pkl.",
    ),
    KnownRace(
        "Composer",
        ("mosaicml", "composer"),
        ">=0.32",
        (("composer/utils/checkpoint.py", "download_checkpoint"),),
        "Every rank of Composer unpacks a compressed .pt checkpoint into the same file.",
    ),
)


def _is_installed(race: KnownRace) -> bool:
    found = (each for name in race.packages for each in metadata.distributions(name=name))
    return any(SpecifierSet(race.versions).contains(each.version, prereleases=True) for each in found)


def find(races: tuple[KnownRace, ...], frames: Iterable[Frame]) -> tuple[KnownRace, Frame] | None:
    """With the library's line. One side must be inside the function that is at fault."""
    for frame in frames:
        for race in races:
            is_there = any(PurePath(frame[0]).match(file) and frame[2] == name for file, name in race.places)
            if is_there and _is_installed(race):
                return race, frame
    return None
