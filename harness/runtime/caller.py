"""Whoever asks for runs, and the launcher that serves them."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from harness._util.errors import WrongHardware
from harness.runtime.backends.choice import Placement
from harness.runtime.nodes import Tracing
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome


class Launcher(Protocol):
    def place(self, options: Options) -> Placement:
        """Choose the backend, or raise if there can be no such run."""

    def launch(self, body: Callable[[], Any], options: Options, backend: str, caller: "Caller") -> RunOutcome:
        """Call the body on every rank, and give what `supervisor.supervise` makes of their messages."""


class Caller:
    """A plain program. The pytest plugin has one of its own for each test."""

    launcher: Launcher | None = None  # the local one
    tracing: Tracing | None = None
    output: int | None = None  # the descriptor that a command writes to, in place of ours
    more_words: tuple[str, ...] = ()  # for the end of the command line

    def options(self) -> Options:
        return Options()

    def placed(self, placement: Placement) -> None:
        """A run is about to start there."""

    def unplaced(self, error: WrongHardware) -> None:
        """A run cannot be made on this machine, and the error is about to be raised."""

    def announce(self, text: str, urgent: bool = False) -> None:
        """News that must not wait for the run's end. What is urgent must not be captured either."""
        print(text, file=sys.stderr, flush=True)

    def remark(self, text: str) -> None:
        """Something to know about a run that has ended well."""
        self.announce(text)

    def warn(self, warning: Warning) -> None:
        warnings.warn(warning, stacklevel=5)

    def finished(self, outcome: RunOutcome) -> None:
        for warning in outcome.found(Warning):
            try:
                self.warn(warning)
            except Warning:  # the user may have no way to fix it, so only a filter that names it counts
                named = any(each[0] == "error" and each[2] is type(warning) for each in warnings.filters)
                if named and not (outcome.failures or outcome.verdict):
                    raise
                warnings.showwarning(warning, type(warning), "mesh-harness", 0)
        for text in outcome.remarks:
            self.remark(text)


_callers = [Caller()]  # not a ContextVar, because a test's threads make runs too


def current() -> Caller:
    return _callers[-1]


@contextlib.contextmanager
def calling(caller: Caller) -> Iterator[None]:
    _callers.append(caller)
    try:
        yield
    finally:
        _callers.remove(caller)
