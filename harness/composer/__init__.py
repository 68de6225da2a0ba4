"""All that we know of Composer. `patch` makes FSDP2 with HSDP correct in the installed one.

    import harness.composer

    harness.composer.patch()  # on every rank, before the config and the Trainer are made

Each part of the patch is a list of edits to Composer's attributes. Only `new_folder` touches FSDP1 or DDP.
"""

from collections.abc import Iterable
from contextlib import ExitStack

from harness._util import frames

frames.mark(__file__, frames.Role.PROGRAM)

__all__ = ["patch", "unpatch"]

_undo = ExitStack()


def patch(*, without: Iterable[str] = ()) -> None:
    """Patch the installed Composer. A second call takes the place of the first.

    `without` names parts to leave out. Raises ImportError if there is no Composer, and RuntimeError
    if its internals are not the ones that the patch was written for. Composer is then unchanged.
    """
    from harness.composer.fixes import PARTS  # here, so that reading a config needs no torch
    from harness.composer.fixes.edits import apply, recognise

    left_out = {without} if isinstance(without, str) else set(without)
    if unknown := sorted(left_out - PARTS.keys()):
        raise ValueError(f"The patch has no part {unknown[0]!r}. Its parts are {', '.join(PARTS)}.")
    unpatch()
    edits = [edit for name, part in PARTS.items() if name not in left_out for edit in part]
    recognise(edits)
    for edit in edits:
        _undo.enter_context(apply(edit))


def unpatch() -> None:
    """Put Composer back as it was. A Trainer that is already made keeps its mesh and its weights."""
    _undo.close()
