"""The verdicts of a check, as text and as JSON."""

import textwrap
from dataclasses import dataclass
from typing import Any, Literal

from harness.mesh.plan import MeshPlan

Verdict = Literal["passed", "failed", "not tried"]
_WIDTH = 100


@dataclass(frozen=True)
class Stage:
    name: str
    verdict: Verdict
    detail: str
    """What held, the cause of the failure, or why it could not be tried."""
    fix: str = ""


@dataclass(frozen=True)
class Report:
    subject: str
    ran_on: MeshPlan
    stages: tuple[Stage, ...]
    notes: tuple[str, ...]
    backend: str = "gloo"

    @property
    def exit_status(self) -> int:
        verdicts = {stage.verdict for stage in self.stages}
        return 1 if "failed" in verdicts else 3 if "not tried" in verdicts else 0

    def as_json(self) -> dict[str, Any]:
        return {
            "subject": self.subject,
            "backend": self.backend,
            "verdict": {0: "passed", 1: "failed", 3: "incomplete"}[self.exit_status],
            "ran_on": {"names": self.ran_on.names, "shape": self.ran_on.shape, "ranks": self.ran_on.ranks},
            "stages": [
                {"name": each.name, "verdict": each.verdict, "detail": each.detail, "cure": each.fix}
                for each in self.stages
            ],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        rows = [f"{'Stage':<13}{'Verdict':<11}Detail"]
        for stage in self.stages:
            verdict = "FAILED" if stage.verdict == "failed" else stage.verdict
            rows.append(_hanging(f"{stage.name:<13}{verdict:<11}", stage.detail))
            if stage.fix:
                label = "Fix" if stage.verdict == "failed" else "To go further"
                rows.append(_hanging(" " * 24, f"{label}: {stage.fix}"))
        notes = [_hanging("  - ", note) for note in self.notes]
        where = f"{self.subject} (emulated GPUs)" if self.backend == "emulated" else self.subject
        ending = {
            0: f"Every stage passed on {where}.",
            1: f"This config fails on {where}.",
            3: f"No full answer: nothing failed on {where}, but not every stage could be tried.",
        }
        return "\n".join([*rows, "", "How this differs from your job:", *notes, "", ending[self.exit_status]])


def _hanging(prefix: str, text: str) -> str:
    """Wrapped beside a prefix. Errors may quote the user's file, so control characters are escaped."""
    shown = "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)
    lines = [
        line
        for paragraph in shown.splitlines()
        for line in textwrap.wrap(
            paragraph, _WIDTH - len(prefix), break_long_words=False, break_on_hyphens=False
        )
    ]
    return prefix + ("\n" + " " * len(prefix)).join(lines)
