"""`--report`: a rehearsal's outcome for other programs."""

import json
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement

from harness.runtime.rehearsal import NO_ANSWER, JobResult, Rehearsal

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(path: Path, rehearsal: Rehearsal) -> None:
    facts = _facts(rehearsal)
    if path.suffix.lower() == ".xml":
        ElementTree(_junit(facts)).write(path, "utf-8", xml_declaration=True)
    else:
        path.write_text(json.dumps(facts, indent=2) + "\n")


def _facts(rehearsal: Rehearsal) -> dict[str, Any]:
    status, fault = rehearsal.exit_status(), rehearsal.fault
    is_incomplete = status == NO_ANSWER and rehearsal.gaps()
    return {
        "verdict": "incomplete" if is_incomplete else "failed" if status else "passed",
        "exit_status": status,
        "command_status": rehearsal.status,
        "checks": rehearsal.checks(),
        "not_checked": rehearsal.gaps(),
        "warnings": rehearsal.warnings(),
        "fault": fault and {"kind": type(fault).__name__, "report": str(fault)},
        "crash_test": {"kills": rehearsal.kills, "restarts": rehearsal.restarts} if rehearsal.kills else None,
        "jobs": [_job(rehearsal, job) for job in rehearsal.jobs],
    }


def _job(rehearsal: Rehearsal, job: JobResult) -> dict[str, Any]:
    outcome = job.outcome
    return {
        "program": job.program,
        "backend": outcome.backend,
        "ranks": outcome.world_size,
        "nodes": job.nodes,
        "ending": rehearsal.ending(job),
        "peak_memory": {rank: usage.allocated for rank, usage in outcome.peak_memory.items()},
        "peak_reserved_memory": {rank: usage.reserved for rank, usage in outcome.peak_memory.items()},
        "remarks": outcome.remarks,
        "fault": {"kind": job.fault_name, "report": outcome.report()}
        if job in rehearsal.at_fault()
        else None,
    }


def _junit(facts: dict[str, Any]) -> Element:
    """A case for each job, and one for the command as a whole."""
    suite = SubElement(root := Element("testsuites"), "testsuite", name="mesh-harness")

    def add(name: str, backend: str, tag: str, fault: dict[str, str] | None) -> None:
        case = SubElement(
            suite, "testcase", classname=f"mesh-harness.{backend}", name=_NOT_IN_XML.sub("?", name)
        )
        if fault:
            text = _NOT_IN_XML.sub("?", fault["report"])
            SubElement(case, tag, type=fault["kind"], message=text.partition("\n")[0]).text = text

    for number, job in enumerate(facts["jobs"], 1):
        add(f"job {number}: {job['program']}", job["backend"], "failure", job["fault"])
    if facts["verdict"] == "incomplete":
        add(
            "the command",
            "command",
            "error",
            {"kind": "NotChecked", "report": "\n".join(facts["not_checked"])},
        )
    else:
        is_unexplained = facts["exit_status"] and suite.find("*/failure") is None
        own = {"kind": "ExitStatus", "report": f"It exited with {facts['exit_status']}."}
        add("the command", "command", "failure", facts["fault"] or (own if is_unexplained else None))
    for name, tag in ("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error"):
        suite.set(name, str(len(suite.findall(tag))))
    return root
