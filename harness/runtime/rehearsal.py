"""What came of a whole command, be it `run` or `exec`: its jobs, its faults, and what went unchecked."""

from dataclasses import dataclass, field

from harness._util.errors import NothingAudited, RunError
from harness._util.wording import counted, name_ranks
from harness.files import shim
from harness.runtime.messages import Failed
from harness.runtime.options import Options
from harness.runtime.outcome import RunOutcome

FAULT, NO_ANSWER = 1, 3


@dataclass(eq=False)
class JobResult:
    outcome: RunOutcome
    program: str
    name: str = ""  # among a command's jobs
    world: str | None = "the run's"  # where its ranks met; None for a process without a group
    restarts: int = 0  # by an elastic launcher, before this attempt
    claimed_rank: str | None = None

    @property
    def nodes(self) -> int:
        return len(set(self.outcome.hosts.values())) or 1

    @property
    def title(self) -> str:
        if self.world:
            return (
                f"{self.program}: {counted(self.outcome.world_size, 'rank')} on {counted(self.nodes, 'node')}"
            )
        who = f"rank {self.claimed_rank} before it made a group" if self.claimed_rank else "one process"
        return " on ".join([f"{self.program}: {who}", *filter(None, self.outcome.hosts.values())])

    @property
    def was_cut_short(self) -> bool:
        return bool(self.outcome.failures) and not self.outcome.own_failures() and not self.has_verdict

    @property
    def has_verdict(self) -> bool:
        verdict = self.outcome.verdict
        return bool(verdict) and not isinstance(verdict, NothingAudited) and not self.outcome.broken

    @property
    def fault_name(self) -> str:
        return type(self.outcome.error()).__name__

    @property
    def has_failed(self) -> bool:
        """A script may well expect a process without a group to fail, but not for lack of memory."""
        ranks = self.outcome.own_failures() if self.name else self.outcome.failures  # no launcher ends ours
        failures = [self.outcome.failures[rank] for rank in ranks]
        is_oom = any(isinstance(each, Failed) and "OutOfMemoryError" in each.summary for each in failures)
        return (
            bool(failures) and not self.outcome.broken and (bool(self.world or self.claimed_rank) or is_oom)
        )


@dataclass
class Rehearsal:
    options: Options
    jobs: list[JobResult]
    fault: RunError | None = None  # of the command as a whole
    status: int = 0  # the command's own
    unseen: list[str] = field(default_factory=list)  # why some of its processes were not watched
    interrupted: bool = False  # a signal was passed on to it
    remarks: list[str] = field(default_factory=list)
    kills: int = 0  # that a crash test has tried
    restarts: int = 0  # that it needed for them
    unanswered: list[str] = field(default_factory=list)  # what a crash test could not tell

    def _was_restarted(self, job: JobResult) -> bool:
        later = self.jobs[self.jobs.index(job) + 1 :]
        return any(each.program == job.program and each.restarts > job.restarts for each in later)

    def at_fault(self) -> list[JobResult]:
        return [
            job
            for job in self.jobs
            if job.has_verdict or (job.has_failed and not self._was_restarted(job) and not self.fault)
        ]

    def found_a_fault(self) -> bool:
        return bool(self.fault or self.at_fault())

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(str(each) for job in self.jobs for each in job.outcome.found(Warning)))

    def ending(self, job: JobResult) -> str:
        if job in self.at_fault():
            return job.fault_name
        if self._was_restarted(job):
            return "it failed, and its launcher started it again"
        if job.outcome.failures or job.outcome.broken:
            return "it ended early"
        return "no fault found without a kill" if self.kills else "no fault found"

    def gaps(self) -> list[str]:
        """What could not be checked."""
        gaps = [str(job.outcome.broken) for job in self.jobs if job.outcome.broken]
        gaps += self.unanswered
        if not self.jobs and not self.fault:
            return [*self.unseen, "No process of the command used a GPU or made a process group."]
        gaps += [why for why in self.unseen if not why.endswith("it has no torch")]
        if self.status or self.found_a_fault():
            return gaps
        for job in self.jobs:
            if job.was_cut_short and not job.outcome.in_step and not self._was_restarted(job):
                gaps.append(f"{job.title}: {name_ranks(job.outcome.failures)} did not come to an end.")
        if self.options.audit:  # one job may only prepare the data for another
            unaudited = [job.outcome for job in self.jobs if not job.outcome.audited]
            gaps += {
                str(each.verdict or "The audit saw no job through to its end."): None
                for each in unaudited
                if len(unaudited) == len(self.jobs) or (each.verdict and each.stepped)
            }
        return gaps

    def exit_status(self) -> int:
        if self.fault or any(job.has_verdict for job in self.jobs):
            return FAULT
        if self.at_fault():
            return self.status or FAULT
        return NO_ANSWER if self.gaps() and not (self.status and self.jobs) else self.status

    def checks(self) -> dict[str, bool]:
        backend = self.jobs[0].outcome.backend if self.jobs else "gloo"
        options, on_gpus = self.options, backend == "emulated"
        has_peers = any(job.outcome.world_size > 1 and not job.outcome.groupless for job in self.jobs)
        return {
            "hangs and mismatches": options.watch and has_peers,
            "stream races": on_gpus and options.stream_races != "off",
            "file races": options.file_races != "off" and not shim.problem() and has_peers,
            "memory": backend != "gloo",
            "the audit": any(job.outcome.audited for job in self.jobs),
            "restarts after a kill": bool(self.kills),
        }
