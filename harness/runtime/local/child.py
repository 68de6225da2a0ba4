"""The first steps of every process that the harness starts, be it a server or a rank."""

import os
import socket
import sys
import tempfile
import traceback
from importlib import import_module
from typing import NoReturn

from harness._util import frames
from harness.runtime.local import lifeline
from harness.runtime.local.wire import Channel
from harness.runtime.messages import Start

frames.mark(__file__, frames.Role.START)


def command(descriptors: list[int]) -> list[str]:
    """The command line of a fresh interpreter that calls `begin`, using this very copy of the harness."""
    code = (
        f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import begin; "
        "begin([int(descriptor) for descriptor in sys.argv[2:]])"
    )
    return [sys.executable, "-u", "-c", code, str(frames.HARNESS.parent), *map(str, descriptors)]


def begin(descriptors: list[int]) -> NoReturn:
    status = 1
    try:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        control, far_end, *extras = descriptors
        lifeline.hang_from(far_end)
        channel = Channel(socket.socket(fileno=control))
        start: Start = channel.receive()
        module, _, function = start.entry.partition(":")
        _take_on(start)
        getattr(import_module(module), function)(channel, start.argument, *extras)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # never return into the stack of the process that this one was forked from


def _take_on(start: Start) -> None:
    for name in os.environ.keys() - start.environment.keys():
        del os.environ[name]
    os.environ.update(start.environment.items() - os.environ.items())
    os.chdir(start.folder)
    sys.path[:], sys.argv[:] = start.path, start.argv
    tempfile.tempdir = None
