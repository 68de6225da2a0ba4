"""`expect_warm_groups`: a check that no group is first used in a block."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.errors import ColdGroup
from harness.watch import tap
from harness.watch.frames import show_site
from harness.wording import spans


class _FirstUses(tap.Listener):
    def __init__(self) -> None:
        self.found: dict[tuple[str, bool], tap.Use] = {}

    def before(self, use: tap.Use) -> None:
        # Beside NCCL, gloo serves CPU tensors, and it connected when the group was made.
        if use.cold and (use.on_device or not use.group.has_nccl):
            self.found.setdefault((use.group.key, use.on_device), use)


@contextmanager
def expect_warm_groups() -> Iterator[None]:
    """Raise `ColdGroup` on leaving the block if any thread first used a group inside it."""
    tap.install()
    first_uses = _FirstUses()
    tap.listeners.insert(0, first_uses)
    try:
        yield
    finally:
        tap.listeners.remove(first_uses)
    if uses := list(first_uses.found.values()):
        raise ColdGroup(_report(uses))


def _report(uses: list[tap.Use]) -> str:
    count = "1 group was" if len(uses) == 1 else f"{len(uses)} groups were"
    lines = [f"{count} first used inside expect_warm_groups().", ""]
    for use in uses:
        lines.append(f"  {use.group.label} [{spans(use.group.members)}], by {use.signature.op}")
        lines += [f"      {line}" for line in show_site(use.site)]
    cure = (
        "On NCCL a first use blocks until every member arrives. Call harness.warm_up(mesh) before the block."
    )
    return "\n".join([*lines, "", cure])
