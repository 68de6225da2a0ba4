"""The last words of `run` and `exec`: what was seen and checked, and then what is wrong."""

from harness._util.wording import counted, listed, name_ranks
from harness.emulation import usage
from harness.files import shim
from harness.runtime import backends
from harness.runtime.options import Options
from harness.runtime.rehearsal import JobResult, Rehearsal

_MOST_JOBS = 8


def faults(rehearsal: Rehearsal) -> list[str]:
    reports = []
    for job in rehearsal.at_fault():
        needs_title = len(rehearsal.jobs) > 1 or not job.world
        title = f"In job {rehearsal.jobs.index(job) + 1}, {job.title}:\n" if needs_title else ""
        reports.append(f"{title}{job.outcome.report()}")
    return reports + ([str(rehearsal.fault)] if rehearsal.fault else [])


def text(rehearsal: Rehearsal) -> str:
    gaps = [f"Not checked: {gap}" for gap in rehearsal.gaps()]
    seen = "\n".join(_seen(rehearsal)) if rehearsal.jobs else ""
    return "\n\n".join(filter(None, [seen, *rehearsal.remarks, "\n".join(gaps), *faults(rehearsal)]))


def _seen(rehearsal: Rehearsal) -> list[str]:
    jobs, backend = rehearsal.jobs, backends.named(rehearsal.jobs[0].outcome.backend)
    ran = [name for name, has_run in rehearsal.checks().items() if has_run]
    checks = listed(ran or ["that it ends"])
    lines = [f"mesh-harness saw {counted(len(jobs), 'job')} on {backend.label}, and checked {checks}."]
    if rehearsal.options.file_races != "off" and (problem := shim.problem()):
        lines.append(f"Races on files were not looked for, as {problem}.")
    if rehearsal.options.only_ranks:
        lines.append(
            f"Only {name_ranks(rehearsal.options.present)} ran, so hangs, mismatches, races on files and "
            "whatever the others do differently were not checked."
        )
    for number, job in list(enumerate(jobs, 1))[-_MOST_JOBS:]:
        lines += [f"Job {number}, {job.title}: {rehearsal.ending(job)}.", *_details(job, rehearsal.options)]
    return lines


def _details(job: JobResult, options: Options) -> list[str]:
    outcome, lines = job.outcome, []
    if job.world and outcome.groupless and not outcome.error():
        is_all = len(outcome.groupless) == outcome.world_size
        who = "The script" if is_all else name_ranks(outcome.groupless).capitalize()
        lines.append(f"{who} never made a process group, so nothing distributed was checked.")
        if outcome.backend == "gloo":
            lines.append("If it looked for a GPU and found none, try --backend emulated.")
    if outcome.peak_memory:
        per_node = outcome.world_size // job.nodes
        lines.append(usage.report(outcome.peak_memory, outcome.hosts, options.shapes_only, per_node))
    return lines + outcome.remarks
