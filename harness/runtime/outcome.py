"""What came of a run, and which of its troubles is the cause."""

import math
import pickle
from dataclasses import dataclass, field
from typing import Any

from harness._util import frames, timing
from harness._util.errors import Finding, Mismatch, RankDied, RunError, add_note
from harness._util.wording import fold, listed, name_ranks, rank_table
from harness.emulation.usage import Usage
from harness.runtime import backends
from harness.runtime.messages import Died, EarlyEnd, Failed, Unhandled

_TRY_EMULATED = (
    'This code wants CUDA or NCCL. Emulated GPUs run it as it is: pass backend="emulated", '
    "--ranks-backend=emulated to pytest, or --backend emulated to mesh-harness run."
)

_ONLY_ON_SEVERAL_NODES = {
    "invalid device ordinal": "Each node numbers its GPUs from 0, so choose one by LOCAL_RANK.",
    "FileNotFoundError": "A node-local folder holds only what the ranks of that node have put there.",
}

Trouble = Failed | Died


@dataclass
class RunOutcome:
    world_size: int
    backend: str = "gloo"
    values: dict[int, bytes | None] = field(default_factory=dict)
    failures: dict[int, Trouble] = field(default_factory=dict)  # each rank's first
    verdict: RunError | None = None
    broken: RunError | None = None  # a fault of the harness's own, which voids everything else
    verdict_time: float = math.inf  # if the verdict is about one moment, which a failure may follow
    findings: dict[Finding, list[int]] = field(default_factory=dict)  # with their ranks
    peak_memory: dict[int, Usage] = field(default_factory=dict)
    unhandled: list[Unhandled] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # what the audit checked, and what was recorded
    audited: bool = False  # to its end, and without a fault
    groupless: list[int] = field(default_factory=list)  # ranks that ended without making a process group
    verdict_follows_xfail: bool = False  # the ranks that failed as expected account for all of it
    hosts: dict[int, str] = field(default_factory=dict)  # by rank, if there are several nodes
    hint: str = ""  # what may lie behind a failure
    stepped: bool = False  # the audit saw an optimizer step
    libraries: tuple[str, ...] = ()  # that rank 0 had imported by then, in a crash test
    stopped: bool = False  # on purpose, by a crash test
    in_step: bool = False  # every rank came to its end, and no call was left open

    def add(self, rank: int, trouble: Trouble) -> None:
        earlier = self.failures.get(rank)
        if earlier is None or (_ended_early(earlier) and not _ended_early(trouble)):
            self.failures[rank] = trouble

    def has_failed(self) -> bool:
        return not all(map(_ended_early, self.failures.values()))

    def xfailed(self) -> set[int]:
        return {
            rank
            for rank, each in self.failures.items()
            if getattr(each, "early_end", None) is EarlyEnd.XFAILED
        }

    def own_failures(self) -> set[int]:
        return {rank for rank, trouble in self.failures.items() if not _knock_on(trouble)}

    def causes(self) -> list[tuple[list[int], Trouble]]:
        """Identical troubles folded, the likeliest cause first. Knock-on errors appear only if alone."""
        ordered = dict(sorted(self.failures.items(), key=lambda item: _precedence(item[1])))
        folded = fold(
            ordered, key=lambda trouble: trouble.text if isinstance(trouble, Failed) else repr(trouble[1:])
        )
        if any(not _knock_on(trouble) and not _ended_early(trouble) for _, trouble in folded):
            folded = [(ranks, trouble) for ranks, trouble in folded if not _knock_on(trouble)]
        return [(sorted(ranks), trouble) for ranks, trouble in folded]

    def verdict_leads(self) -> bool:
        """Whether the watch's verdict is the cause, rather than a rank's own failure."""
        if self.broken:
            return True
        hard = [trouble for _, trouble in self.causes() if not _ended_early(trouble)]
        if self.verdict is None or not hard:
            return self.verdict is not None
        return self.verdict_time < (math.inf if isinstance(hard[0], Died) else hard[0].time)

    def aftermath(self) -> str:
        """What happened beside the first cause."""
        lines = [f"Also, {name_ranks(ranks)}: {_summary(trouble)}" for ranks, trouble in self.causes()[1:]]
        lines += self._on_which_nodes()
        lines += filter(None, [self.hint])
        if self.verdict and not isinstance(self.verdict, Mismatch):
            lines.append(f"Afterwards: {self.verdict}")
        elif caveat := backends.named(self.backend).caveat:
            lines.append(caveat)
        if self.backend == "gloo" and any(
            getattr(each, "wants_gpu", False) for each in self.failures.values()
        ):
            lines.append(_TRY_EMULATED)
        return "\n".join(lines)

    def _on_which_nodes(self) -> list[str]:
        if not (any(self.hosts.values()) and self.failures):
            return []
        ranks, trouble = self.causes()[0]
        places = fold({rank: self.hosts[rank] for rank in ranks if rank in self.hosts})
        line = f", at {frames.place_in_traceback(trouble.text)}" if isinstance(trouble, Failed) else ""
        lines = [f"That was on {listed([f'{host} ({name_ranks(there)})' for there, host in places])}{line}."]
        return lines + [hint for words, hint in _ONLY_ON_SEVERAL_NODES.items() if words in _summary(trouble)]

    def found(self, base: type) -> list[Any]:
        """The findings of that kind, as exceptions."""
        where = f" ({backend.label})" if (backend := backends.named(self.backend)).caveat else ""
        return [
            kind(f"{name} on {name_ranks(sorted(ranks))}{where}: {what}\n\n{detail}".strip())
            for (kind, name, what, detail), ranks in self.findings.items()
            if issubclass(kind, base)
        ]

    def harden(self, name: str, kind: type[RunError]) -> None:
        """Turn the warnings of that name into errors."""
        self.findings = {
            each._replace(kind=kind) if each.name == name else each: ranks
            for each, ranks in self.findings.items()
        }
        self.verdict = self.verdict or next(iter(self.found(kind)), None)

    def error(self) -> BaseException | None:
        if self.verdict_leads() or not self.failures:
            return self.broken or self.verdict
        ranks, trouble = self.causes()[0]
        if isinstance(trouble, Died):
            each = "each of " if len(ranks) > 1 else ""
            headline = f"RankDied: {each}{name_ranks(ranks)} of {self.world_size} {trouble.how}."
            stack = rank_table(dict.fromkeys(ranks, trouble.stack))
            return RankDied("\n\n".join(filter(None, [headline, stack, self.aftermath()])))
        error = _exception_in(trouble)
        where = f"Raised on {name_ranks(ranks)} of {self.world_size}.\n{self.aftermath()}".strip()
        if type(error) is RunError:  # its text is the whole report
            return RunError(f"{error}\n{where}")
        add_note(error, where)
        error.__dict__.setdefault("rank", ranks[0])
        return error

    def report(self) -> str | None:
        """What went wrong, as text, for callers that need no exception."""
        causes = self.causes()
        if causes and isinstance(causes[0][1], Failed) and not self.verdict_leads():
            ranks, trouble = causes[0][0], causes[0][1]
            headline = f"Failed on {name_ranks(ranks)} of {self.world_size}:"
            return f"{headline}\n\n{trouble.text}\n{self.aftermath()}".strip()
        error = self.error()
        return str(error) if error else None

    def results(self) -> list[Any]:
        """The ranks' values, or the error that there is instead."""
        __tracebackhide__ = True
        if (error := self.error()) is not None:
            raise error
        results = []
        for rank in range(self.world_size):
            try:
                results.append(pickle.loads(self.values[rank] or b""))
            except Exception as problem:
                raise pickle.UnpicklingError(
                    f"the result of rank {rank} cannot be unpickled: {problem}"
                ) from problem
        return results


def _ended_early(trouble: Trouble) -> bool:
    return isinstance(trouble, Failed) and trouble.early_end is not None


def _knock_on(trouble: Trouble) -> bool:
    return isinstance(trouble, Failed) and trouble.knock_on


def _precedence(trouble: Trouble) -> tuple[bool, bool, float]:
    early = timing.DEATH_IS_HEARD_LATE if isinstance(trouble, Died) else 0
    return _ended_early(trouble), _knock_on(trouble), trouble.time - early


def _summary(trouble: Trouble) -> str:
    return trouble.summary if isinstance(trouble, Failed) else trouble.how


def _exception_in(failure: Failed) -> BaseException:
    """The rank's own exception, or a RunError with its text if it cannot be made here."""
    try:
        error: BaseException = pickle.loads(failure.payload or b"")
    except Exception:
        return RunError(f"A rank raised an exception that cannot be pickled.\n\n{failure.text}")
    return error
