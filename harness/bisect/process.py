"""Run a command to a deadline, and leave none of its processes behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from harness._util import timing

_PR_SET_PDEATHSIG = 1


def run_logged(
    command: Sequence[str],
    log: Path,
    timeout: float,
    env: Mapping[str, str] | None = None,
    stdout: Path | None = None,
) -> int | None:
    """Append the command's output to `log`. Returns its exit status, or None if it ran out of time."""
    with log.open("ab") as errors, (stdout or log).open("ab") as output:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,  # Ctrl-C must not reach the probe, where it would pass for a failure
            preexec_fn=_die_with_parent,
        )
    descendants = []
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        descendants = _descendants(process.pid)
        process.send_signal(signal.SIGUSR1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timing.STACK_DUMP)
        return None
    finally:
        if process.returncode is None:
            descendants += _descendants(process.pid)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        for descendant in descendants:  # some have groups of their own
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        process.wait()


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
