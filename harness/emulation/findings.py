"""Tells the emulation whose code is whose, and words what it finds."""

import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from harness._util.calls import group_label
from harness._util.errors import Finding, GpuWarning, StreamRace
from harness._util.frames import Origin, Role, origin, roles_of, show_site
from harness._util.wording import spans
from harness.emulation.runtime import Access, Author, Collective, Line, Listener

_TORCH = Path(torch.__file__).parent
# By the start of a path inside torch. The first that fits counts.
_PARTS = {
    Author.WRAPPER: (
        *("distributed/distributed_c10d", "distributed/c10d_logger", "distributed/_functional_collectives"),
        *("cuda/", "accelerator/", "_tensor.py", "_ops.py", "utils/_device", "_dynamo/", "_compile.py"),
    ),
    Author.PARALLELISM: ("distributed/", "nn/parallel/"),
    Author.TORCH: ("",),
}


class Teller(Listener):
    def __init__(self, tell: Callable[[Finding], None], races: str) -> None:
        self._tell, self._races = tell, races
        self._told: set[object] = set()

    def author_of(self, file: str) -> Author:
        if Role.OBSERVER in roles_of(file):
            return Author.OBSERVER
        if Role.START in roles_of(file):
            return Author.START
        if Path(file).is_relative_to(_TORCH):
            inside = Path(file).relative_to(_TORCH).as_posix()
            return next(author for author, starts in _PARTS.items() if inside.startswith(starts))
        return {Origin.USER: Author.USER, Origin.LIBRARY: Author.LIBRARY}.get(origin(file), Author.WRAPPER)

    def name_group(self, description: str, members: list[int]) -> str:
        return f"{group_label(description)} [{spans(members)}]"

    def _is_news(self, topic: object) -> bool:
        is_news = topic not in self._told
        self._told.add(topic)
        return is_news

    def race(self, earlier: Access, later: Access) -> None:
        is_torchs = _is_torchs_own(earlier, later)
        if not self._is_news("torch's" if is_torchs else (earlier.line, later.line)):
            return
        what, cure = _explain(earlier, later)
        if is_torchs:
            cure = "Both sides are inside torch, so your code cannot mend it. No other such race is shown."
        is_error = self._races == "error" and not is_torchs
        detail = "\n".join([*_side(earlier), *_side(later), "", cure])
        self._tell(Finding(StreamRace if is_error else GpuWarning, "StreamRace", what, detail))

    def hazard(self, first_use: Collective, in_flight: Collective) -> None:
        if not self._is_news((first_use.group, in_flight.group)):
            return
        lines = []
        for role, call in ("first use", first_use), ("in flight", in_flight):
            lines += [f"  {role}  {call.op} on {call.group}", f"{'':13}{_show(call.line)}"]
        cure = (
            "NCCL's bug reports tie this to deadlocks. Call harness.warm_up(mesh) as soon as the mesh is "
            "made, or torch.cuda.synchronize() before the first use."
        )
        what = "NCCL would connect one group while another's kernel may be running."
        self._tell(Finding(GpuWarning, "First-use hazard", what, "\n".join([*lines, "", cure])))

    def remark(self, text: str) -> None:
        self._tell(Finding(GpuWarning, "A note", text, ""))


def _is_torchs_own(earlier: Access, later: Access) -> bool:
    """A layer or an optimizer is torch's code too, but it is the user who chooses its stream."""
    makers = [side.owner.made_at for side in (earlier, later) if side.owner.made_at]
    return (
        all(line.by_torch for line in [*makers, earlier.line])
        and (later.line.by_torch or _in_an_optimizers_step())
        and (bool(makers) or earlier.line.by_parallelism or later.line.by_parallelism)
    )


def _in_an_optimizers_step() -> bool:
    """Whoever wrote the optimizer, torch owes it finished gradients."""
    wrapper = _TORCH / "optim" / "optimizer.py"
    return any(Path(frame.f_code.co_filename) == wrapper for frame, _ in traceback.walk_stack(None))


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
    freed = ", and then freed" * access.freed
    return [f"  {_verb(access)[0]:<8} by {access.op}{where}{freed}", f"{'':11}{_show(access.line)}"]


def _show(line: Line) -> str:
    return (
        show_site(((line.code.co_filename, line.number, line.code.co_name),))[0] if line.code else str(line)
    )
