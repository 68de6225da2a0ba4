"""Follows a run's messages until its outcome is known. It cares not where the ranks are."""

import contextlib
import logging
import math
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from harness._util import clock, timing
from harness._util.errors import Deadlock, Finding, InternalError, Mismatch, RunError, RunTimeout
from harness._util.wording import rank_table
from harness.hangs import report
from harness.hangs.judge.ledger import differences
from harness.hangs.judge.verdict import deadlocked
from harness.hangs.records import RankState, Span, call_of
from harness.hangs.trace import Trace
from harness.hangs.watcher import Watcher
from harness.runtime import backends
from harness.runtime.backends import flight_recorder
from harness.runtime.caller import Caller
from harness.runtime.messages import Broke, Died, Done, Failed, FlightRecord, StateRequest, Stepped, Unhandled
from harness.runtime.nodes import host_name
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome
from harness.training.follower import Follower
from harness.training.snapshot import LeftOut, Snapshot, Unused, Wrapped, Wrote
from harness.training.unused import DdpHints

_log = logging.getLogger(__name__)


class Ranks(Protocol):
    """A launcher's link to the ranks of one run."""

    def poll(self, seconds: float) -> list[tuple[int, Any]]: ...
    def ask(self, request: StateRequest) -> None: ...
    def release(self, ranks: Iterable[int]) -> None: ...
    def stacks(self, ranks: Iterable[int]) -> dict[int, list[str]]: ...
    def lost(self) -> list[int]: ...


def supervise(ranks: Ranks, options: Options, backend: str, caller: Caller) -> RunOutcome:
    with contextlib.ExitStack() as files:
        trace = Trace(Path(options.trace), options.world_size, backend) if options.trace else None
        if trace:
            files.callback(trace.close)
        supervisor = _Supervisor(ranks, options, backend, caller, trace)
        try:
            return supervisor.follow()
        except BaseException as interruption:
            if not isinstance(interruption, RunError | OSError):  # Ctrl-C, or pytest-timeout
                caller.announce(f"Interrupted. The ranks were here:\n\n{supervisor.whereabouts()}")
            raise


class _Supervisor:
    def __init__(
        self, ranks: Ranks, options: Options, backend: str, caller: Caller, trace: Trace | None
    ) -> None:
        self._ranks, self._options, self._backend, self._trace = (
            ranks,
            options,
            backends.named(backend),
            trace,
        )
        self._size = options.world_size
        self._caveat = self._backend.caveat and f"\n\n{self._backend.caveat}"
        self._debugging = options.debug_rank is not None
        self._caller = caller
        self._watcher = Watcher(self._size, lambda: ranks.ask(StateRequest()), self._suspect)
        self._ledger = self._watcher.ledger
        self._outcome = RunOutcome(self._size, backend)
        if options.nodes > 1:
            self._outcome.hosts = {
                rank: host_name(rank * options.nodes // self._size) for rank in range(self._size)
            }
        self._steps = Follower(self._size, backend, options.audit, options.audit_skip, options.recording)
        self._ddp = DdpHints()
        self._over = options.absent  # or done, or dead
        self._outcome.values = dict.fromkeys(options.absent, pickle.dumps(None))
        self._far_enough: set[int] = set()  # for a crash test
        self._flight_records: dict[int, dict[str, Any]] = {}
        self._debug = _log.isEnabledFor(logging.DEBUG)

    def _suspect(self, text: str) -> None:
        if not self._debugging:
            self._caller.announce(text + self._caveat, urgent=True)

    def follow(self) -> RunOutcome:
        outcome = self._outcome
        deadline = clock.monotonic() + self._options.deadline
        trouble_since = math.inf
        while True:
            self._listen(timing.POLL)
            now = clock.monotonic()
            if outcome.broken or outcome.stopped:
                break
            if outcome.has_failed() or self._ledger.mismatch or outcome.verdict_time < math.inf:
                trouble_since = min(trouble_since, now)
                if self._has_seen_enough(now - trouble_since):
                    break
            elif len(self._over) == self._size and (not self._ledger.open or self._watcher.nothing_abandoned):
                break
            if self._options.watch and (verdict := self._watcher.tick(now)) and self._is_the_end():
                outcome.verdict = type(verdict)(f"{verdict}{self._flight_recorder()}{self._caveat}")
                break
            if now > deadline:
                headline = f"RunTimeout: the run did not finish within {self._options.timeout:g} s."
                outcome.verdict = RunTimeout(
                    f"{headline}\n\n{self.whereabouts()}{self._flight_recorder()}{self._caveat}"
                )
                break
        if outcome.stopped:
            self._steps.finish(stopped=True)
            return outcome
        if len(self._over) == self._size and not (
            outcome.failures
            or outcome.verdict
            or outcome.broken
            or outcome.found(RunError)
            or self._ledger.mismatch
        ):
            outcome.remarks = self._steps.finish()
            self._hear_the_audit()
            outcome.audited = self._options.audit and not self._steps.found
        if errors := outcome.found(RunError):
            outcome.verdict = errors[0]
        elif meeting := self._ledger.mismatch:
            states = self._ask_everyone()
            outcome.verdict = Mismatch(report.mismatch(self._ledger, meeting, states) + self._caveat)
            others = {rank: call for rank, call in meeting.items() if rank not in outcome.xfailed()}
            outcome.verdict_follows_xfail = not any(differences(call, others) for call in others.values())
            outcome.verdict_time = sorted(call.time for call in meeting.values())[1]
        outcome.hint = self._ddp.text()
        if outcome.hint and isinstance(outcome.verdict, Deadlock | Mismatch | RunTimeout):
            outcome.verdict.args, outcome.hint = (f"{outcome.verdict}\n\n{outcome.hint}",), ""
        outcome.in_step = len(self._over) == self._size and not self._ledger.open
        for rank in set() if outcome.in_step else set(self._ranks.lost()) - outcome.own_failures():
            outcome.failures[rank] = Died(clock.now(), "went silent: its process or node is lost", [])
        return outcome

    def _is_the_end(self) -> bool:
        """The peers of a rank that failed as expected are bound to be left waiting. Others may yet fail."""
        if not (xfailed := self._outcome.xfailed()):
            return True
        states = self._watcher.states
        others = {rank: state for rank, state in states.items() if rank not in xfailed}
        stuck = deadlocked(self._ledger, states, self._size)
        follows = not deadlocked(self._ledger, others, self._size)
        is_the_end = not follows or len(self._over | stuck.keys()) == self._size
        self._outcome.verdict_follows_xfail = follows and is_the_end
        return is_the_end

    def _has_seen_enough(self, waited: float) -> bool:
        if len(self._over) == self._size:
            return True
        if self._debugging and self._options.debug_rank in self._outcome.failures.keys() - self._over:
            return False  # it is at a post-mortem prompt
        if (meeting := self._ledger.mismatch) and not self._outcome.has_failed():
            members = {member for call in meeting.values() for member in call.members}
            return members <= meeting.keys() or waited > timing.LET_MEMBERS_ARRIVE
        if not self._outcome.has_failed():  # a finding, which other ranks may be about to share
            return waited > timing.LET_OTHERS_FAIL
        if len(self._over | self._outcome.own_failures()) == self._size and not meeting:
            return False  # nobody is kept waiting, so let their teardowns take their time
        if waited > timing.LET_OTHERS_FAIL:
            self._ranks.release(self._over)
        return waited > timing.GIVE_UP

    def _listen(self, seconds: float) -> None:
        for rank, message in self._ranks.poll(seconds):
            if self._debug:
                _log.debug("rank %d: %.300r", rank, message)
            if type(message) is tuple:
                self._ledger.add(call_of(message))
                continue
            match message:
                case Span() if self._trace:
                    self._trace.add(rank, message)
                case RankState():
                    self._watcher.states[rank] = message
                case FlightRecord():
                    self._flight_records[rank] = message.dump
                case Broke():
                    self._outcome.broken = InternalError(message.report)
                case Finding():
                    self._found(message, [rank])
                case Snapshot() | Wrote() | LeftOut():
                    self._outcome.stepped = True
                    self._steps.add(rank, message)
                    self._hear_the_audit()
                case Stepped() if self._caller.tracing and (enough := self._caller.tracing.stop_after):
                    self._far_enough |= {rank} if message.steps >= enough else set()
                    self._outcome.stopped = len(self._far_enough) == self._size
                case Stepped():
                    self._outcome.libraries += message.libraries
                case Wrapped() | Unused():
                    self._ddp.add(rank, message)
                case Unhandled():
                    self._outcome.unhandled.append(message)
                case Failed():
                    self._outcome.add(rank, message)
                case Died():
                    self._outcome.add(rank, message)
                    self._over.add(rank)
                case Done():
                    self._outcome.values[rank] = message.value
                    if not message.made_a_group:
                        self._outcome.groupless.append(rank)
                    if message.peak_memory is not None:
                        self._outcome.peak_memory[rank] = message.peak_memory
                    self._over.add(rank)

    def _hear_the_audit(self) -> None:
        if self._steps.found:
            self._found(*self._steps.found)

    def _found(self, finding: Finding, ranks: list[int]) -> None:
        outcome = self._outcome
        outcome.findings[finding] = sorted({*outcome.findings.get(finding, ()), *ranks})
        if issubclass(finding.kind, RunError):
            outcome.verdict_time = min(
                outcome.verdict_time, clock.now() if outcome.has_failed() else -math.inf
            )

    def _ask_everyone(self, flight_recorder: bool = False) -> dict[int, RankState]:
        states = self._watcher.states = {}
        self._ranks.ask(StateRequest(flight_recorder))
        deadline = clock.monotonic() + timing.LAST_ANSWER * (4 if flight_recorder else 1)
        while len(states) < self._size - len(self._options.absent) and clock.monotonic() < deadline:
            self._listen(timing.POLL)
        return states

    def whereabouts(self) -> str:
        states = self._ask_everyone()
        stacks = self._ranks.stacks(rank for rank in range(self._size) if rank not in states)
        picture = report.picture(self._ledger, states, self._size)
        dumped = rank_table({rank: stack for rank, stack in stacks.items() if stack})
        return f"{picture}\n\nStacks of those that gave no answer:\n\n{dumped}" if dumped else picture

    def _flight_recorder(self) -> str:
        if not self._backend.transport.queues:
            return ""
        self._ask_everyone(flight_recorder=True)
        return flight_recorder.attach(self._flight_records)
