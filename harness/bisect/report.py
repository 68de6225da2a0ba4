"""Progress and results, as text and as JSON."""

import re
import textwrap
from collections.abc import Callable, Sequence

from harness.bisect.layout import excludes
from harness.bisect.model import Result, Revision, Step

Again = Callable[[str], str]  # the command that tests a revision

_MOST_LINES = 30
_MOST_PROGRESS_CHARACTERS = 160
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def step_start(revision: str, place: str) -> str:
    return f"{place:<20}{_short(revision):<11} "


def step_end(step: Step) -> str:
    line = f"{step.outcome.verdict:<5}{step.seconds:6.1f} s"
    if step.runs > 1:
        line += f", {_tally(step)}"
    if step.resumed:
        line += " (from the interrupted search)"
    if step.outcome.verdict == "skip":
        line += "  " + textwrap.shorten(step.outcome.detail, _MOST_PROGRESS_CHARACTERS)
    return _printable(line) + "\n"


def step_text(step: Step) -> str:
    lines = [f"{_short(step.revision)} is {_adjective(step)}.", *_block(step.outcome.detail.splitlines())]
    if step.runs > 1:
        lines.append(f"It {_tally(step)}.")
    return _printable("\n".join([*lines, f"Log: {step.log}"]))


def step_json(step: Step) -> dict[str, object]:
    return {
        "revision": step.revision,
        "verdict": step.outcome.verdict,
        "detail": step.outcome.detail,
        "runs": step.runs,
        "failures": step.failures,
        "seconds": round(step.seconds, 3),
        "probe_seconds": round(step.probe_seconds, 3),
        "resumed": step.resumed,
        "log": step.log,
    }


def result_text(result: Result, again: Again) -> str:
    paragraphs = [_headline(result)]
    if culprit := _culprit(result):
        paragraphs[0] += f"\n  {culprit.subject}" if culprit.subject else ""
        if culprit.files:
            paragraphs.append("\n".join(["Changed files:", *_block(culprit.files)]))
    elif result.candidates:
        paragraphs.append("\n".join(_candidate_line(result, revision) for revision in result.candidates))
    shown = _step_to_show(result)
    if shown.outcome.verdict == "bad":
        lines = _block(shown.outcome.detail.splitlines())
        paragraphs.append("\n".join([f"Failure at {_short(shown.revision)}:", *lines]))
    if max(result.good.runs, result.bad.runs) > 1:
        paragraphs.append(f"The bad end {_tally(result.bad)}, and the good end {_tally(result.good)}.")
    paragraphs += [f"Note: {note}" for note in _notes(result)]
    paragraphs.append(f"Log: {shown.log}\nAgain: {again(shown.revision)}")
    return _printable("\n\n".join(paragraphs))


def result_json(result: Result, again: Again) -> dict[str, object]:
    culprit, shown = _culprit(result), _step_to_show(result)
    answer = culprit.id if culprit else None
    pin = _step_at(result, culprit.id).torch_pin if culprit else None
    return {
        "status": result.status,
        "message": _headline(result),
        "first_bad": None if result.fixed else answer,
        "first_fixed": answer if result.fixed else None,
        "subject": culprit.subject if culprit else None,
        "files": culprit.files if culprit else [],
        "candidates": [revision.id for revision in result.candidates],
        "failure": shown.outcome.detail if shown.outcome.verdict == "bad" else None,
        "torch": {"in_use": result.torch, "pin": pin, "excluded": excludes(pin, result.torch)},
        "notes": _notes(result),
        "log": shown.log,
        "again": again(shown.revision),
        "good": step_json(result.good),
        "bad": step_json(result.bad),
        "steps": [step_json(step) for step in result.steps],
    }


def _headline(result: Result) -> str:
    sought = "fixed" if result.fixed else "bad"
    if culprit := _culprit(result):
        return f"First {sought} {'release' if culprit.subject is None else 'commit'}: {culprit.id}"
    if result.status == "ambiguous":
        return f"Skips hide the answer. The first {sought} revision is one of these {len(result.candidates)}:"
    if result.status == "older_than_fork":
        fork = _short(result.steps[-1].revision)
        old, new = ("--bad", "--good") if result.fixed else ("--good", "--bad")
        return (
            f"The ends are on different branches, and {fork}, where they part, is already {sought}.\n"
            f"Search again with {new} {fork} and an older {old}."
        )
    return "\n".join(line for end in ("good", "bad") if (line := _fault_of_end(result, end)))


def _fault_of_end(result: Result, end: str) -> str | None:
    step = result.good if end == "good" else result.bad
    name = f'The "{end}" revision {_short(step.revision)}'
    if step.outcome.verdict == end:
        return None
    if step.outcome.verdict == "skip":
        return f"{name} cannot be tested: {step.outcome.detail}"
    if step.outcome.verdict == "bad":
        return f"{name} is bad: the probe fails there."
    return f"{name} is good: the probe passes there. If it fails only at times, raise --repeat."


def _candidate_line(result: Result, revision: Revision) -> str:
    step = _step_at(result, revision.id)
    line = f"  {_short(revision.id)}  {revision.subject or ''}".rstrip()
    reason = textwrap.shorten(step.outcome.detail, _MOST_PROGRESS_CHARACTERS)
    return f"{line}\n      " + (
        f"skipped: {reason}" if step.outcome.verdict == "skip" else step.outcome.verdict
    )


def _notes(result: Result) -> list[str]:
    notes = list(result.notes)
    for revision in result.candidates:
        pin = _step_at(result, revision.id).torch_pin
        if excludes(pin, result.torch):
            notes.append(
                f"{_short(revision.id)} asks for torch{pin}, "
                f"which excludes the torch {result.torch} in use.\n"
                "To rule that out as the cause, choose another environment with --python."
            )
    if result.candidates and result.bad.failures < result.bad.runs:
        missed = (1 - result.bad.failures / result.bad.runs) ** result.bad.runs
        if missed >= 0.01:
            notes.append(
                f"At the bad end's rate, a bad revision passes all {result.bad.runs} runs "
                f"{missed:.0%} of the time. Raise --repeat to be surer."
            )
    return notes


def _culprit(result: Result) -> Revision | None:
    return result.candidates[0] if result.status == "found" else None


def _step_at(result: Result, revision: str) -> Step:
    return next(step for step in result.steps if step.revision == revision)


def _step_to_show(result: Result) -> Step:
    """The failure nearest to the change, or else the end that stopped the search."""
    if result.good.outcome.verdict != "good":
        return result.good
    return next((step for step in reversed(result.steps) if step.outcome.verdict == "bad"), result.bad)


def _adjective(step: Step) -> str:
    return "skipped" if step.outcome.verdict == "skip" else step.outcome.verdict


def _tally(step: Step) -> str:
    return f"failed {step.failures} of {step.runs} runs"


def _short(revision: str) -> str:
    return revision[:9] if re.fullmatch(r"[0-9a-f]{40,}", revision) else revision


def _block(lines: Sequence[str]) -> list[str]:
    rest = [f"... and {len(lines) - _MOST_LINES} more lines"] if len(lines) > _MOST_LINES else []
    return [f"  {line}".rstrip() for line in [*lines[:_MOST_LINES], *rest]]


def _printable(text: str) -> str:
    """A commit's subject or a test's message must not drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)
