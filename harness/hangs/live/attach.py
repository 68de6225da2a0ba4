"""`harness.attach`: a thread in each rank of a real job, which sleeps until some rank stalls."""

import atexit
import contextlib
import hashlib
import logging
import math
import os
import secrets
import sys
import threading
from typing import Any

import torch.distributed as dist

from harness import emulation
from harness._torch import c10d
from harness._torch.knock_on import is_knock_on
from harness._util import clock, timing
from harness._util.calls import OWN_THREAD
from harness.hangs.dumps.history import End
from harness.hangs.live.board import Board
from harness.hangs.live.inquiry import Answer, conclude, may_be_deadlocked
from harness.hangs.live.neighbours import Neighbours
from harness.hangs.live.rank_state import RankReader
from harness.intercept import chain

_log = logging.getLogger("harness")
_monitor: "_Monitor | None" = None


def attach(after: float = 60, abort: bool = False) -> None:
    """Have one rank explain a hang of this job, once a rank has waited `after` seconds without progress.

    Call it on every rank, at the same point. With `abort`, a job that is proved unable to go on then
    exits with status 1 on every rank. A second call only changes the two settings.
    """
    global _monitor
    if isinstance(after, bool) or not isinstance(after, int | float) or not 0 < after < math.inf:
        raise ValueError(f"after must be a number of seconds above 0, not {after!r}")
    if _monitor and _monitor.pid == os.getpid():
        _monitor.after, _monitor.abort = after, abort
        return
    try:
        _monitor = _Monitor(after, abort)
    except Exception as error:
        _switched_off(error)


def _switched_off(error: Exception) -> None:
    _log.warning("mesh-harness: attach is switched off: %s", repr(error).partition("\\n")[0][:300])


class _Monitor:
    def __init__(self, after: float, abort: bool) -> None:
        self.after, self.abort, self.pid = after, abort, os.getpid()
        self._reader, self._token = RankReader(), secrets.token_hex(4)
        self._progress: object = None
        self._moved_at = clock.monotonic()
        self._free_at = 0.0  # from when this rank may lead an inquiry
        self._told, self._aborting = set[str](), False
        self._reported: tuple[object, float] | None = None  # the progress at which this rank told of a wait
        self._ending, self._explained, self._joined = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"{OWN_THREAD} attach", daemon=True)
        self._thread.start()
        self._next_hook, sys.excepthook = sys.excepthook, self._uncaught
        atexit.register(self._end)
        if dist.is_initialized():  # so that a rank which dies on its next line is missed
            self._joined.wait(timing.ATTACH_ANSWER)

    def _uncaught(self, kind: Any, error: BaseException, trace: Any) -> None:
        """gloo does not hang when a peer dies. Its calls fail, on ranks that are not to blame."""
        self._reported = None
        is_ours = os.getpid() == self.pid and self._thread.is_alive() and is_knock_on(error)
        if not (is_ours and self._aborting):
            self._next_hook(kind, error, trace)
        if is_ours:
            self._reader.error, self._free_at = (
                error,
                min(self._free_at, clock.monotonic() + 3 * timing.ATTACH_ANSWER),
            )
            self._explained.wait(timing.ATTACH_LAST_WORDS)

    def _end(self) -> None:
        if os.getpid() == self.pid:
            self._ending.set()
            # A thread that leaves torch while Python shuts down would abort it.
            self._thread.join(timing.ATTACH_ANSWER)
            self._tell_that_it_is_over()

    def _tell_that_it_is_over(self) -> None:
        reported, self._reported = self._reported, None
        if reported:
            waited = clock.monotonic() - reported[1]
            line = f"mesh-harness, on rank {self._rank}: the wait is over after {waited:.0f} s. No hang."
            print(line, file=sys.stderr, flush=True)

    def _run(self) -> None:
        try:
            while not self._ending.is_set():
                if dist.is_initialized():
                    self._follow_a_world()
                else:
                    self._ending.wait(timing.ATTACH_TICK)
        except Exception as error:
            if not self._ending.is_set():
                _switched_off(error)
        finally:
            chain.remove(self._reader.journal)
            self._explained.set()
            self._joined.set()

    def _follow_a_world(self) -> None:
        world = id(dist.group.WORLD)
        try:
            self._rank, self._size = dist.get_rank(), dist.get_world_size()
            with (
                contextlib.closing(Board(c10d.default_store(), self._size)) as self._board,
                contextlib.closing(Neighbours(self._job(), self._rank)) as self._neighbours,
            ):
                self._joined.set()
                while id(dist.group.WORLD) == world and not self._ending.is_set():
                    self._tick()
        except (ValueError, KeyError):
            if id(dist.group.WORLD) == world:  # else it was destroyed under our hands
                raise

    def _job(self) -> object:
        return self._board.address if self._board.address[1] else self._token  # which no other rank has

    def _tick(self) -> None:
        if self._reported and self._reported[0] != self._progress:  # a tick late, in case the call has failed
            self._tell_that_it_is_over()
        if self._reader.journal.has_failed:
            self._ending.set()  # which the chain has logged
        if (progress := self._reader.progress()) != self._progress:
            self._progress, self._moved_at = progress, clock.monotonic()
        has_failed = bool(self._reader.error) and not self._explained.is_set()
        is_quiet = clock.monotonic() - self._moved_at >= self.after
        if notice := self._board.read(is_quiet or has_failed):
            self._heed(notice)
        elif clock.monotonic() >= self._free_at and (has_failed or (is_quiet and self._waits())):
            self._lead()
        else:
            self._ending.wait(timing.ATTACH_TICK)

    def _waits(self) -> bool:
        history, seen = self._reader.read()
        self._free_at = clock.monotonic() + min(self.after, timing.ATTACH_LAST_WORDS)
        is_still_quiet = self._reader.progress() == self._progress
        return is_still_quiet and (
            seen.is_held or any(End.UNFINISHED in lane.ends for lane in history.lanes.values())
        )

    def _heed(self, notice: Any) -> None:
        if "verdict" in notice:
            self._told.add(notice["verdict"])
            if self._token in notice["abort"]:
                self._aborting = True
                self._board.answer(self._rank, None)
                self._exit(notice["leader"] == self._token)
            if self._reader.error:
                self._explained.set()
            self._free_at = clock.monotonic() + self.after
        elif self._board.is_latest():
            self._board.answer(self._rank, self._answer(notice.get("thorough", False)).plain())
            # By then, its leader must have died.
            self._free_at = clock.monotonic() + 3 * timing.ATTACH_ANSWER + self._size / 100

    def _answer(self, thorough: bool) -> Answer:
        history, seen = self._reader.read(thorough)
        progress = self._reader.progress()
        quiet = clock.monotonic() - self._moved_at if progress == self._progress else 0
        digest = hashlib.sha256(repr([progress, self._token]).encode()).hexdigest()[:16]
        loading, dead = self._reader.is_loading(), self._neighbours.dead()
        return Answer(history, seen, digest, quiet, loading, self._token, dead)

    def _announce(self, **notice: Any) -> bool:
        is_ours = self._board.post({"leader": self._token, **notice})
        self._heed(self._board.take())
        return is_ours

    def _lead(self) -> None:
        rounds, progress = list[dict[int, Answer]](), self._progress
        for _ in range(2):
            if not self._announce(thorough=bool(rounds) and may_be_deadlocked(rounds[0], self._size)):
                return
            answers = self._board.answers(self._size, timing.ATTACH_ANSWER)
            rounds.append({rank: Answer.of(plain) for rank, plain in answers.items()})
        found = conclude(rounds[0], rounds[1], self._size)
        aborts = bool(found and found.is_hopeless and self.abort)
        if found and (aborts or found.identity not in self._told):
            lines = [f"\nmesh-harness, on rank {self._rank}:", found.report]
            if emulation.is_installed():
                lines.append("This ran on emulated GPUs.")
            if aborts:
                lines.append("The job ends here, as abort=True asks.")
            print("\n".join(lines) + "\n", file=sys.stderr, flush=True)
            self._reported = None if found.is_hopeless or self._reader.error else (progress, self._moved_at)
        verdict = {
            "verdict": found and found.identity,
            "abort": [each.token for each in rounds[1].values()] if aborts else [],
        }
        self._announce(**verdict)

    def _exit(self, is_leader: bool) -> None:
        """The store may end with any rank, so each stays a moment for the others to read of it."""
        with contextlib.suppress(Exception):
            if is_leader:
                self._board.answers(self._size, timing.ATTACH_ANSWER / 2)
            else:
                clock.sleep(self._board.period + timing.ATTACH_ANSWER / 2)
            sys.stdout.flush()
        os._exit(1)
