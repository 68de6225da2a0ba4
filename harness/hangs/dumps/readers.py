"""Reads dumps in child processes, for speed, and so that no file can run code, or take all time or memory.

A few hundred bytes of pickle can stand for 2**40 items, and Python hashes or copies those in native code.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import pickle
import resource
import signal
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from harness._util import timing
from harness.hangs.dumps.flight_recorder import history_of
from harness.hangs.dumps.history import History, shared

LARGEST_FILE = 256 * 10**6
_MOST_READERS = 8
_MEMORY, _MEMORY_FOR_A_BYTE = 2**29, 30  # a real dump takes about ten times its size
_TOO_COSTLY = "it unfolds into far more than a dump of its size can hold"

Reading = tuple[History, bool] | str  # with whether it is from emulated GPUs; or why it cannot be read


def read_all(files: Sequence[tuple[int, Path]]) -> Iterator[Reading]:
    """In the order given. Each file has its rank."""
    count = min(os.cpu_count() or 1, _MOST_READERS, len(files))
    with contextlib.ExitStack() as started:
        pipes = [started.enter_context(_reader(files[first::count])) for first in range(count)]
        for index in range(len(files)):
            try:
                reading = pipes[index % count].recv()
            except EOFError:
                reading = _TOO_COSTLY
                pipes[index % count] = started.enter_context(_reader(files[index + count :: count]))
            for lane in () if isinstance(reading, str) else reading[0].lanes.values():
                ours = {
                    key: shared(shape)
                    for key, shape in dict(zip(map(id, lane.shapes), lane.shapes, strict=True)).items()
                }
                lane.shapes = list(map(ours.__getitem__, map(id, lane.shapes)))
            yield reading


@contextlib.contextmanager
def _reader(files: Sequence[tuple[int, Path]]) -> Iterator[Connection]:
    near, far = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(files, near, far))
    with near:
        with far:
            process.start()
        try:
            yield near
        finally:
            process.kill()
            process.join()


def _serve(files: Sequence[tuple[int, Path]], near: Connection, far: Connection) -> None:
    near.close()
    gc.disable()  # a dump has no cycles, and many objects
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for rank, file in files:
        try:
            dump = _load(file)
            reading: Reading = history_of(dump, rank), dump.get("comm_lib_version") == "emulated"
        except Exception as error:  # unpickling and a strange layout can raise nearly anything
            reading = _why(error)
        far.send(reading)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names the code {f'{module}.{name}'!r}, which no dump does")


def _load(file: Path) -> Any:
    if (size := file.stat().st_size) > LARGEST_FILE:
        raise ValueError(f"it is larger than the limit of {LARGEST_FILE // 10**6} MB")
    signal.setitimer(signal.ITIMER_PROF, timing.READ_A_DUMP + timing.READ_A_BYTE * size)
    with contextlib.suppress(ValueError):  # the user's own limit is lower
        room = psutil.Process().memory_info().vms + _MEMORY + _MEMORY_FOR_A_BYTE * size
        resource.setrlimit(resource.RLIMIT_AS, (room, resource.getrlimit(resource.RLIMIT_AS)[1]))
    with file.open("rb") as stream:  # from one that cannot peek, such as BytesIO, pickle is four times slower
        return _PlainData(stream).load() if stream.peek(1).startswith(pickle.PROTO) else json.load(stream)


def _why(error: Exception) -> str:
    if isinstance(error, MemoryError | RecursionError):
        return _TOO_COSTLY
    if isinstance(error, EOFError | json.JSONDecodeError) or "truncated" in str(error):
        return "it is truncated, or is no dump"
    if isinstance(error, pickle.UnpicklingError | OSError | ValueError):
        return ascii(str(error))[1:-1][:200]
    return f"it is not laid out as a dump is ({ascii(error)[:100]})"
