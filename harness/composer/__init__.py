"""Makes FSDP2 with HSDP correct in the installed Composer.

    import harness.composer

    harness.composer.patch()  # on every rank, before the config and the Trainer are made

Each part of the patch is a list of edits to Composer's attributes. Only `new_folder` touches FSDP1 or DDP.
"""

from collections.abc import Iterable
from contextlib import ExitStack

from harness.composer import checkpoints, config, gradients, meshes, weights
from harness.composer.edits import apply, recognise

__all__ = ["patch", "unpatch"]

_PARTS = {
    "mesh": [*config.EDITS, meshes.PLANNED_MESH],
    "warm_up": meshes.WARM_UP,
    "gloo": [meshes.GLOO],
    "rank0_load": [weights.RANK0_LOAD],
    "equal_replicas": weights.EQUAL_REPLICAS,
    "root_gradients": [gradients.ROOT_GRADIENTS],
    "tp_optimizer": [gradients.TP_OPTIMIZER],
    "mixed_meshes": gradients.MIXED_MESHES,
    "sharded_save": checkpoints.SHARDED_SAVE,
    "new_folder": checkpoints.NEW_FOLDER,
    "load_errors": checkpoints.LOAD_ERRORS,
}
_undo = ExitStack()


def patch(*, without: Iterable[str] = ()) -> None:
    """Patch the installed Composer. A second call takes the place of the first.

    `without` names parts to leave out. Raises ImportError if there is no Composer, and RuntimeError
    if its internals are not the ones that the patch was written for. Composer is then unchanged.
    """
    left_out = {without} if isinstance(without, str) else set(without)
    if unknown := sorted(left_out - _PARTS.keys()):
        raise ValueError(f"The patch has no part {unknown[0]!r}. Its parts are {', '.join(_PARTS)}.")
    unpatch()
    edits = [edit for name, part in _PARTS.items() if name not in left_out for edit in part]
    recognise(edits)
    for edit in edits:
        _undo.enter_context(apply(edit))


def unpatch() -> None:
    """Put Composer back as it was. A Trainer that is already made keeps its mesh and its weights."""
    _undo.close()
