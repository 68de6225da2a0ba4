"""Each job writes its record and its trace apart. Which jobs will have one is known only at the end."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.runtime.options import Options
from harness.runtime.rehearsal import JobResult
from harness.training.record import folder as records


def claim(options: Options) -> None:
    if options.recording:
        records.claim(options.recording.path)


def for_job(options: Options, scratch: Path, job: str, size: int) -> Options:
    own = options.but(
        world_size=size,
        nodes=1,
        timeout=math.inf,
        record=options.record and scratch / f"record-{job}",
        trace=options.trace and scratch / f"trace-{job}",
    )
    claim(own)
    return own


def deliver(options: Options, scratch: Path, jobs: Sequence[JobResult]) -> None:
    """The first goes where the user said, and any others beside it."""
    if options.record:
        trained = [job for job in jobs if records.size_of(scratch / f"record-{job.name}")]
        for place, job in enumerate(trained):
            records.claim(target := _numbered(Path(options.record).absolute(), place))
            shutil.copytree(source := scratch / f"record-{job.name}", target, dirs_exist_ok=True)
            shown = str(target.relative_to(Path.cwd()) if target.is_relative_to(Path.cwd()) else target)
            job.outcome.remarks = [line.replace(str(source), shown) for line in job.outcome.remarks]
        for job in jobs:
            job.outcome.remarks = [line for line in job.outcome.remarks if str(scratch) not in line]
    if options.trace:
        Path(options.trace).parent.mkdir(parents=True, exist_ok=True)
        for place, job in enumerate([job for job in jobs if job.world] or jobs[:1]):
            shutil.copyfile(scratch / f"trace-{job.name}", _numbered(Path(options.trace), place))


def _numbered(path: Path, place: int) -> Path:
    return path.with_name(f"{path.stem}-{place + 1}{path.suffix}") if place else path
