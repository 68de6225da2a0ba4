"""`expect_warm_groups`: a check that no group is first used in a block."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness import intercept
from harness._util.errors import ColdGroup, RunError
from harness._util.frames import show_site
from harness._util.wording import spans
from harness.intercept import chain, tap


class _FirstUses(chain.Interceptor):
    def __init__(self) -> None:
        self.found: dict[object, chain.Use] = {}
        self.error: Exception | None = None

    def call(self, use: chain.Use, arguments: object) -> None:
        # A transport that only serves a GPU group's CPU tensors connected when the group was made.
        if use.cold and use.transport == use.group.transport():
            self.found.setdefault(use.group, use)

    def broke(self, error: Exception) -> None:
        self.error = error


@contextmanager
def expect_warm_groups() -> Iterator[None]:
    """Raise `ColdGroup` on leaving the block if any thread first used a group inside it."""
    tap.add(first_uses := _FirstUses())
    intercept.warm_blocks += 1
    try:
        yield
    finally:
        intercept.warm_blocks -= 1
        chain.remove(first_uses)
    if first_uses.error:
        raise RunError("expect_warm_groups failed, so it checked nothing.") from first_uses.error
    if uses := list(first_uses.found.values()):
        raise ColdGroup(_report(uses))


def _report(uses: list[chain.Use]) -> str:
    count = "1 group was" if len(uses) == 1 else f"{len(uses)} groups were"
    lines = [f"{count} first used inside expect_warm_groups().", ""]
    for use in uses:
        lines.append(f"  {use.group.label} [{spans(use.group.members)}], by {use.signature.op}")
        lines += [f"      {line}" for line in show_site(use.site)]
    fix = (
        "On NCCL a first use blocks until every member arrives. Call harness.warm_up(mesh) before the block."
    )
    return "\n".join([*lines, "", fix])
