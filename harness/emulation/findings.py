"""Tells the emulation whose code is whose, and words what it finds."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from harness._util import known_races, places
from harness._util.calls import group_label
from harness._util.errors import Finding, GpuWarning, StreamRace
from harness._util.frames import Frame, Origin, Role, origin, roles_of, show_site
from harness._util.wording import spans
from harness.emulation.devices import OWN_GPU_FIX
from harness.emulation.runtime import Access, Author, Collective, Line, Listener

_TORCH = Path(torch.__file__).parent
# By the start of a path inside torch.
_PARALLELISM = "distributed/", "nn/parallel/"
_PASS_CALLS_ON = (
    "distributed/distributed_c10d",
    "distributed/c10d_logger",
    "distributed/_functional_collectives",
)


class Reporter(Listener):
    def __init__(self, tell: Callable[[Finding], None], races: str, ignored: Sequence[str] = ()) -> None:
        self._tell, self._races, self._ignored = tell, races, ignored
        self._told: set[object] = set()

    def author_of(self, file: str) -> Author:
        if Role.OBSERVER in roles_of(file):
            return Author.OBSERVER
        if Role.START in roles_of(file):
            return Author.START
        if Path(file).is_relative_to(_TORCH):
            inside = Path(file).relative_to(_TORCH).as_posix()
            is_parallelism = inside.startswith(_PARALLELISM) and not inside.startswith(_PASS_CALLS_ON)
            return Author.PARALLELISM if is_parallelism else Author.PLUMBING
        return {Origin.USER: Author.USER, Origin.LIBRARY: Author.LIBRARY}.get(origin(file), Author.PLUMBING)

    def name_group(self, description: str, members: list[int]) -> str:
        return f"{group_label(description)} [{spans(members)}]"

    def _is_news(self, topic: object) -> bool:
        is_news = topic not in self._told
        self._told.add(topic)
        return is_news

    def race(self, earlier: Access, later: Access) -> None:
        if not self._is_news((earlier.line, later.line)):
            return
        frames = *earlier.line.frames, *later.line.frames
        if any(places.matches(self._ignored, file, line) for file, line, _ in frames):
            return
        what, fix = _explain(earlier, later)
        if not (known := known_races.find(known_races.ON_STREAMS, _in_libraries(earlier.line, later.line))):
            detail = "\n".join([*_side(earlier), *_side(later), "", fix])
            self._tell(
                Finding(StreamRace if self._races == "error" else GpuWarning, "StreamRace", what, detail)
            )
        elif self._is_news(known[0]):
            self._tell(known[0].finding(what, known[1]))

    def stray(self, device: int, line: Line) -> None:
        if self._is_news(device):
            what = f"cuda:{device} is another rank's GPU, but this one puts a CUDA context and tensors there."
            self._tell(Finding(GpuWarning, "Wrong GPU", what, f"  {_show(line)[0]}\n\n{OWN_GPU_FIX}"))

    def hazard(self, first_use: Collective, in_flight: Collective) -> None:
        if not self._is_news("hazard"):  # one fix serves for all
            return
        lines = []
        for role, call in ("first use", first_use), ("in flight", in_flight):
            lines += [
                f"  {role}  {call.op} on {call.group.rpartition(' [')[0]}",
                f"{'':13}{_show(call.line)[0]}",
            ]
        fix = (
            "NCCL's bug reports tie this to deadlocks. Call harness.warm_up(mesh) as soon as the mesh is "
            "made, or torch.cuda.synchronize() before the first use."
        )
        what = "NCCL would connect one group while another's kernel may be running."
        self._tell(Finding(GpuWarning, "First-use hazard", what, "\n".join([*lines, "", fix])))

    def remark(self, text: str) -> None:
        self._tell(Finding(GpuWarning, "A note", text, ""))


def _in_libraries(earlier: Line, later: Line) -> list[Frame]:
    """torch is not to blame for failing to wait for the user's own stream."""
    inner = earlier.library, later.library, earlier.parallelism, earlier.parallelism and later.parallelism
    return [(code.co_filename, line, code.co_name) for code, line in filter(None, inner)]


def _explain(earlier: Access, later: Access) -> tuple[str, str]:
    doer = "a collective" if earlier.owner.group else "a copy" if later.stream is None else "another stream"
    doing, done, use = ("writing" if earlier.writes else "reading"), *_verb(later)
    if earlier.freed:
        what = f"a freed tensor's memory may be given to a new one before {doer} has finished {doing} it."
        if earlier.stream and not earlier.stream.stream_id and later.stream and later.stream.stream_id:
            return what, "Call stream.wait_stream(torch.cuda.current_stream()) after the new tensor is made."
        if earlier.owner.group:
            return what, "Call work.wait() before its memory is freed."
        return what, "Call tensor.record_stream(stream) before it is freed, or wait for that stream first."
    if later.stream is None:
        what = f"pinned memory is {done} by the host before {doer} has finished {doing} it."
        return what, f"Synchronize the copy's stream, or an event recorded after it, before the {use}."
    what = f"a tensor is {done} before {doer} has finished {doing} it."
    if earlier.owner.group:
        return what, f"Call work.wait() before the {use}, on the stream that makes it."
    return (
        what,
        f"Before the {use}, make the current stream wait for the other, with wait_stream or an event.",
    )


def _verb(access: Access) -> tuple[str, str]:
    return ("written", "write") if access.writes else ("read", "read")


def _side(access: Access) -> list[str]:
    if access.stream is None:
        where = ", on the host"
    elif access.owner.group:
        where = f" on {access.owner.group}, on that group's stream"
    elif access.owner.made_at:
        where = f", on the stream made at {access.owner.made_at}"
    else:
        where = ", on a callback's stream" if access.stream.stream_id else ", on the default stream"
    if access.freed:
        where += ", and then freed"
    return [
        f"  {_verb(access)[0]:<8} by {access.op}{where}",
        *(f"{'':11}{line}" for line in _show(access.line)),
    ]


def _show(line: Line) -> list[str]:
    """The user's line, and then those of the library and of torch that acted for it."""
    return [show_site((frame,))[0] for frame in line.frames] or [str(line)]
