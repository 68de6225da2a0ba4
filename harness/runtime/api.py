"""`harness.run`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from typing_extensions import Unpack

from harness._util.errors import WrongHardware
from harness.runtime.caller import Launcher, current
from harness.runtime.local.launcher import LocalLauncher
from harness.runtime.options import OPTIONS, Options, Settings
from harness.runtime.outcome import RunOutcome

_Value = TypeVar("_Value")


def run(function: Callable[..., _Value], /, *args: Any, **settings: Unpack[Settings]) -> list[_Value]:
    """Call `function(*args)` on fresh ranks whose default group is made, and return the values by rank.

    A rank's exception is raised again here with its own type. The harness's verdicts are
    `RunError`s. Keywords belong to the harness: use `functools.partial` for the function's.
    Under pytest, the command line and the ini file can change the defaults given below.

    Args:
    """
    __tracebackhide__ = True
    options = current().options().but(**settings)
    if not callable(function):
        raise TypeError(f"harness.run takes a function to run on each rank, not {function!r}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"calling {function.__name__} would not run its body: wrap it in a plain function")
    return launch(functools.partial(function, *args), options).results()


run.__doc__ = (run.__doc__ or "").rstrip() + "".join(
    f"\n        {option.name}: {option.help} Default: {option.default!r}." for option in OPTIONS
)


def launch(body: Callable[[], Any], options: Options, launcher: Launcher | None = None) -> RunOutcome:
    """The one path of every run."""
    __tracebackhide__ = True
    caller, options = current(), options.for_a_run()
    launcher = launcher or caller.launcher or LocalLauncher()
    try:
        caller.placed(placement := launcher.place(options))
    except WrongHardware as error:
        caller.unplaced(error)
        raise
    outcome = launcher.launch(body, options, placement.backend, caller)
    caller.finished(outcome)
    return outcome
