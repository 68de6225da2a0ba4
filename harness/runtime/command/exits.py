"""Sees a process of a command end, and with which error, by whichever door it leaves."""

import atexit
import os
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from harness._util import frames

frames.mark(__file__, frames.Role.START)  # below it lie multiprocessing, and the parent's stack

_error: BaseException | None = None  # multiprocessing catches a child's


def call_at_any_exit(leave: Callable[[BaseException | None], None]) -> None:
    exit_now, bootstrap = os._exit, vars(BaseProcess)["_bootstrap"]

    def at_exit() -> None:
        trace = getattr(sys, "last_traceback", None)  # pytest sets it too, for errors that ended nothing
        leave(_error or (sys.last_value if trace and trace.tb_frame.f_back is None else None))

    def exit_after_leaving(status: int) -> NoReturn:
        """A forked child skips the exit hooks."""
        try:
            leave(_error or (SystemExit(status) if status else None))
        finally:
            exit_now(status)

    def bootstrap_watched(child: Any, *args: Any, **kwargs: Any) -> Any:
        child.run = _noting_its_error(child.run)
        return bootstrap(child, *args, **kwargs)

    atexit.register(at_exit)
    os._exit = exit_after_leaving
    BaseProcess._bootstrap = bootstrap_watched  # type: ignore[attr-defined]


def _noting_its_error(run: Callable[[], None]) -> Callable[[], None]:
    def run_watched() -> None:
        global _error
        try:
            run()
        except SystemExit as error:  # torch's spawn exits so, in the middle of handling the error
            _error = (error.__context__ or error) if error.code else None
            raise
        except BaseException as error:
            _error = error
            raise

    return run_watched
