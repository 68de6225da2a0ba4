"""Shows the race detector what the host does to pinned memory without one of torch's operators."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness._torch import cuda
from harness._torch.dispatcher import tree_leaves, tree_map
from harness._torch.patches import cuda as patches
from harness.emulation.imports import after_import
from harness.emulation.runtime import native

_ALREADY_REGISTERED, _NOT_REGISTERED = 712, 713  # cudaError
_WRITING_FUNCTIONS = {np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal}
_registered: dict[int, Any] = {}


def register(start: int, size: int, flags: int) -> int:
    if start in _registered:
        return _ALREADY_REGISTERED
    _registered[start] = native.register_host(start, size)
    return 0


def unregister(start: int) -> int:
    return _NOT_REGISTERED if _registered.pop(start, None) is None else 0


def _plain(value: Any, writes: bool = False) -> Any:
    """Notes the access, if it is to pinned memory, and gives NumPy its own class."""
    if not isinstance(value, PinnedArray):
        return value
    array = value.view(np.ndarray)
    if array.flags.writeable:
        with contextlib.suppress(ValueError, TypeError), cuda.without_modes():  # a view that torch lacks
            native.touch_from_host(torch.from_numpy(array), writes, "NumPy")
    return array


def _method(name: str, writes: bool = False) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(_plain(self, writes), name)(*args, **kwargs)


class PinnedArray(np.ndarray[Any, Any]):
    """What `numpy()` gives for pinned memory. Past `np.asarray`, host_accesses.h still sees a refill."""

    fill, sort = _method("fill", writes=True), _method("sort", writes=True)
    tolist, tobytes, tofile, item, copy, astype, flatten, argmax, argmin, __reduce_ex__, __repr__ = map(
        _method,
        "tolist tobytes tofile item copy astype flatten argmax argmin __reduce_ex__ __repr__".split(),  # noqa: SIM905
    )

    def _part(self, index: Any) -> Any:
        """All of it, unless the index makes a view."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(
            part is None or part is ... or isinstance(part, int | np.integer | slice) for part in parts
        ):
            return self
        return super().__getitem__(parts if ... in parts else (*parts, ...))

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        if not (isinstance(found, np.ndarray) and np.may_share_memory(np.asarray(found), np.asarray(self))):
            _plain(self._part(index))
        return found

    def __setitem__(self, index: Any, value: Any) -> None:
        _plain(self._part(index), writes=True)
        self.view(np.ndarray)[index] = _plain(value)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if given := options.get("out"):
            options["out"] = tuple(_plain(each, writes=True) for each in given)
        result = getattr(ufunc, method)(*map(_plain, inputs), **tree_map(_plain, options))
        return given[0] if given and len(given) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        _plain(args[0] if args and function in _WRITING_FUNCTIONS else options.get("out"), writes=True)
        for each in tree_leaves((args, options)):
            _plain(each)
        return super().__array_function__(function, types, args, options)


def _reading(name: str, read: Any) -> Any:
    """`read` is a method of a tensor, or a function of a dict of them."""

    @functools.wraps(read)
    def noted(*args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("tensors")
        for tensor in given.values() if isinstance(given, dict) else [given]:
            if isinstance(tensor, Tensor):
                native.touch_from_host(tensor, False, name)
        found = read(*args, **kwargs)
        return found.view(PinnedArray) if name == "numpy" and native.expose(given) else found

    return noted


def _watch_safetensors(module: Any) -> None:
    for name in "save", "save_file":
        setattr(module, name, _reading(f"safetensors' {name}", getattr(module, name)))


def install() -> None:
    for patch, name in (patches.TO_LIST, "tolist"), (patches.TO_NUMPY, "numpy"), (patches.PICKLE, "pickling"):
        patch.wrap(functools.partial(_reading, name))
    after_import("safetensors.torch", _watch_safetensors)
