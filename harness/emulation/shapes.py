"""On shapes alone: what stands in for values that decide something, and where the program has used them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._torch.patches import cuda as patches
from harness.emulation import empty_checkpoints, runtime
from harness.emulation.runtime import native

_DECIDES = "A made-up value decided a branch or a shape"
_READ = "A made-up number was read, and may have decided a branch"
_BALANCED = "Choices among made-up scores were spread evenly, so a router had a balanced load"

is_on = False
made_up: dict[tuple[str, str], None] = {}


def _note(what: str) -> None:
    if not native.is_observer():
        made_up[what, str(runtime.current_line())] = None


def _balance(args: list[Any], results: list[Any], dim: int | None) -> None:
    """Each row picks the next few choices in turn."""
    scores, chosen = args[0], results[-1]
    if not scores.is_floating_point() or dim is None or not (scores.dim() and chosen.numel()):
        return
    if native.is_large(chosen.nbytes, chosen.dtype):
        return
    rows = chosen.movedim(dim, -1) if chosen.dim() == scores.dim() else chosen
    rows.copy_(torch.arange(rows.numel(), device="cpu").view(rows.shape) % scores.size(dim))
    _note(_BALANCED)


def _reading(args: list[Any], results: list[Any]) -> None:
    _note(_READ if args[0].is_floating_point() else _DECIDES)


def _deciding(args: list[Any], results: list[Any]) -> None:
    _note(_DECIDES)


def _indexing(args: list[Any], results: list[Any]) -> None:
    masks = [index for index in args[1] if index is not None and index.itemsize == 1]
    if any(native.is_made_up(mask.untyped_storage()) for mask in masks):
        _note(_DECIDES)


def _along(position: int) -> Callable[[list[Any], list[Any]], None]:
    return lambda args, results: _balance(args, results, args[position])


# Each is called after an operator whose results are made up, with host tensors.
INVENTED: dict[str, Callable[[list[Any], list[Any]], None]] = {
    **dict.fromkeys(("argmax", "argmin", "max.dim", "min.dim", "sort"), _along(1)),
    **dict.fromkeys(("topk", "sort.stable"), _along(2)),
    "multinomial": lambda args, results: _balance(args, results, -1),
    **dict.fromkeys(("nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim"), _deciding),
    **dict.fromkeys(("equal", "repeat_interleave.Tensor"), _deciding),
    "index.Tensor": _indexing,
    "_local_scalar_dense": _reading,
}


def invent(op: str, args: list[Any], results: list[Any], was_skipped: bool) -> None:
    INVENTED[op](args, results)


def _listing(tolist: Any) -> Any:
    @functools.wraps(tolist)
    def noted(tensor: Tensor) -> Any:
        if (
            is_on
            and type(tensor) is Tensor
            and not tensor.is_sparse
            and native.is_made_up(tensor.untyped_storage())
        ):
            _reading([tensor], [])
        return tolist(tensor)

    return noted


@functools.cache
def _install() -> None:
    patches.TO_LIST.wrap(_listing)
    empty_checkpoints.install()


def configure(wanted: bool, began: float) -> None:
    global is_on
    is_on = empty_checkpoints.is_on = wanted
    empty_checkpoints.began = began
    native.set_shapes_only(wanted)
    if wanted:
        _install()
