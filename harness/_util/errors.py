"""What the harness finds. Misuse is a ValueError or a TypeError, never one of these."""

from typing import NamedTuple


class RunError(Exception):
    """A run failed for a reason other than a rank's own exception. `str(error)` is the whole report."""


class Deadlock(RunError):
    """Ranks wait for a call that cannot come."""


class Mismatch(RunError):
    """Members of a group met with calls that do not fit together."""


class RankDied(RunError):
    """A rank's process ended before it reported a result."""


class RunTimeout(RunError):
    """The deadline passed."""


class StreamRace(RunError):
    """Two accesses to the same bytes of a GPU, one of them a write, that no wait orders."""


class FileRace(RunError):
    """Two ranks use one path, one of them changes it, and nothing orders them."""


class ResumeFault(RunError):
    """After a kill at some moment of a save, the job does not go on as if it had never stopped."""


class TrainingFault(RunError):
    """The audit found that an optimizer step is wrong."""


class NothingAudited(TrainingFault):
    """The audit saw no optimizer step, or could not compare ranks that train one model."""


class GpuWarning(UserWarning):
    """Something that may go wrong on GPUs, but that is not proved wrong or is not the program's to fix."""


class Finding(NamedTuple):
    """What a rank has found. Equal ones from several ranks are reported once."""

    kind: type[RunError] | type[Warning]
    name: str
    what: str
    detail: str


class ColdGroup(AssertionError):
    """A group was first used inside `expect_warm_groups()`."""


class BackendUnavailable(RuntimeError):
    """The backend that was asked for cannot run on this machine."""


class WrongHardware(BackendUnavailable):
    """The backend works, but not for this run's size or kind. Under pytest this is a skip."""


class TooFewGpus(WrongHardware):
    """The run needs more GPUs than this machine has."""


class InternalError(RunError):
    """A bug of the harness's own. It says nothing of the program, so a command exits with 3."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()}\nThis is a bug in mesh-harness, not in your program. "
            "Please report it, with this traceback and your version of torch."
        )


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, which Python 3.10 lacks."""
    error.__dict__["__notes__"] = [*getattr(error, "__notes__", ()), note]
