"""What depends on torch's internals, for processes that must not pay for importing it."""

import functools
import os
from importlib import metadata
from typing import Any

_RECORDER, _OLD_RECORDER = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"


@functools.cache
def _recorder_switch() -> str:
    """Later torches warn of torch 2.7's name for it."""
    return _OLD_RECORDER if metadata.version("torch").startswith("2.7.") else _RECORDER


def flight_recorder_on() -> dict[str, str]:
    """The variable that switches Flight Recorder on, unless the user has chosen."""
    return {} if {_RECORDER, _OLD_RECORDER} & os.environ.keys() else {_recorder_switch(): "2000"}


def untyped(storage: Any) -> Any:
    return getattr(storage, "_untyped_storage", storage)


def on_host(storage: Any) -> Any:
    """A copy of a typed or untyped storage, of the same class."""
    copy = untyped(storage).cpu()
    if storage is untyped(storage):
        return copy
    return type(storage)(wrap_storage=copy, dtype=storage.dtype, _internal=True)
