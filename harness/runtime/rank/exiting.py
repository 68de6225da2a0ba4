"""What Python does as it exits. A rank is killed rather than finalised, so it does these itself."""

import atexit
import contextlib
import gc
import io
import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from harness._util import heap
from harness._util.frames import Origin, origin

_BUILT_IN_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_NEEDED_BY_FINALISERS = ModuleType, type, FunctionType, int, float, str, os.PathLike, logging.Logger
_finalize: Any = weakref.finalize


class FailedToExit(BaseException):
    """The program came to its end, but its process would have failed."""


def forget_the_servers_hooks() -> None:
    atexit._clear()
    _finalize._registered_with_atexit = False
    for entry in _finalize._registry.values():
        entry.atexit = False


def run_hooks() -> None:
    threading._shutdown()  # type: ignore[attr-defined]  # joins the threads that are not daemons
    atexit._run_exitfuncs()
    # The server's own exit hooks were dropped at the fork, but these two now concern this rank.
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    logging.shutdown()


def remove_temporary_files() -> None:
    """After a failure, when the other hooks might wait for ranks that are gone."""
    for finalizer, entry in list(_finalize._registry.items()):
        if entry.atexit and getattr(entry.func, "__module__", None) == "tempfile":
            with contextlib.suppress(OSError):
                finalizer()


def finalise_script(inherited: Collection[str]) -> None:
    """Flush the standard streams, and drop the objects of the modules that the script brought in."""
    for name in "stdout", "stderr":
        stream = getattr(sys, name)
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception as error:
            raise FailedToExit(f"exited with status 120, as {name} cannot be flushed: {error!r}") from None
    threading.excepthook = lambda args: None  # Python would have frozen the daemons that now lose names
    for name in ["__main__", *reversed([name for name in sys.modules if name not in inherited])]:
        names = getattr(sys.modules.get(name), "__dict__", {})
        if isinstance(file := names.get("__file__"), str) and origin(file) is Origin.USER:
            for key in reversed(list(names)):  # later objects lean on earlier ones
                if not key.startswith("__") and not issubclass(type(names.get(key)), _NEEDED_BY_FINALISERS):
                    names.pop(key, None)
    gc.collect()


def flush_open_files() -> None:
    streams: list[Any] = heap.instances(io.IOBase.__mro__[1])  # the base that built-in files have too
    files = [found for found in streams if io.IOBase in type(found).__mro__ or type(found) in _BUILT_IN_FILES]
    # Outermost first. Compressed files are whole only once closed.
    for file in sorted(
        files, key=lambda file: (type(file) is not io.TextIOWrapper, type(file) in _BUILT_IN_FILES)
    ):
        with contextlib.suppress(Exception):
            file.close() if type(file).__module__ in ("gzip", "bz2", "lzma") else file.flush()


def end_forked_child(error: BaseException | None) -> NoReturn:
    """The body forked. The child must not speak for the rank, but its parent may want its status."""
    status = (
        error.code if isinstance(error, SystemExit) else error and "".join(traceback.format_exception(error))
    )
    with contextlib.suppress(Exception):
        if not isinstance(status, int | None):
            print(status, file=sys.stderr)
        sys.stdout.flush()
    os._exit(status & 255 if isinstance(status, int) else status is not None)
