"""A damaged or unfinished checkpoint must give an error, never a hang or a wrong state."""

import os
import resource
import shutil
import signal
import sys
from pathlib import Path

from harness._util.errors import RankDied, RunError
from harness.training.checks.captured import Captured, Noted
from harness.training.checks.checkpoints import Saved, finish, new_checkpoint, plain_errors
from harness.training.checks.drive import DrivenRun, launch
from harness.training.checks.states import state_problems
from harness.training.checks.subject import Checkpoint


def check_damaged_file(saved: Saved, how: str) -> str | None:
    """Load a copy whose largest shard is `truncated` or `missing`. Return the error that this gives."""
    __tracebackhide__ = True
    folder, step = saved.checkpoint
    copy = folder.parent / how / folder.name
    shutil.copytree(folder, copy)
    victim = _largest_file(copy)
    if how == "missing":
        victim.unlink()
    else:
        os.truncate(victim, victim.stat().st_size // 2)
    return _try_loading(saved, Checkpoint(copy, step), f"With {victim.name} {how}")


def check_killed_save(saved: Saved) -> str | None:
    """Kill ranks halfway through the next save. Return the error that loading it gives."""
    __tracebackhide__ = True
    subject, plan, workload, earlier = saved.subject, saved.plan, saved.workload, saved.checkpoint
    later = new_checkpoint(earlier.folder.parent, earlier.step + 1)
    limit = _largest_file(earlier.folder).stat().st_size // 2

    def die_saving() -> None:
        driven = DrivenRun(subject, plan, workload, earlier)
        driven.train(until=later.step)
        _die_on_writing_past(limit)
        with plain_errors():
            finish(driven.run.save(later.folder))

    try:  # our own log of file events would be the first to pass the limit
        launch(subject, plan, die_saving, **saved.options | {"file_races": "off"})
    except RankDied:
        pass
    else:
        raise AssertionError("The ranks could not be killed while saving, because no file grew as before.")
    error = _try_loading(saved, later, "After a rank was killed while saving")
    if lost := _try_loading(saved, earlier, "After a rank was killed in the next save"):
        raise AssertionError(f"After a rank was killed while saving, the previous checkpoint is lost: {lost}")
    return error


def _die_on_writing_past(size: int) -> None:
    """The kernel then kills this process in mid-file, whichever library is writing."""
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _largest_file(folder: Path) -> Path:
    """A small model's metadata can outweigh its shards, and is in a hidden file."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return max(files, key=lambda path: (not path.name.startswith("."), path.stat().st_size))


def _try_loading(saved: Saved, checkpoint: Checkpoint, situation: str) -> str | None:
    __tracebackhide__ = True
    subject, plan, workload = saved.subject, saved.plan, saved.workload

    def load() -> list[Noted]:
        with plain_errors():
            return DrivenRun(subject, plan, workload, checkpoint).noted

    try:
        run = Captured(launch(subject, plan, load, **saved.options))
    except RunError as verdict:
        raise AssertionError(
            f"{situation}, loading hangs or crashes, and raises no error.\n\n{verdict}"
        ) from None
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for problem in state_problems(run.after(run.start), saved.after(checkpoint.step), own_buffers=False):
        raise AssertionError(f"{situation}, loading raises no error, but {problem}")
    return None
