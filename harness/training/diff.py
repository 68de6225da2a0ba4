"""Compares two records, step by step."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from harness._util.wording import counted
from harness.training.compare.updates import Comparer, Difference, weights_apart
from harness.training.record.reading import Record

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Comparison:
    status: Literal["identical", "same", "different", "incomplete"]
    first_step: int
    last_step: int  # the last that agrees; steps are counted as in the first record
    report: str
    difference: Difference | None = None


def assert_same_training(first: Folder, second: Folder, from_step: int = 1) -> None:
    """Raise AssertionError at the first step and thing in which two recorded runs differ beyond rounding.

    The first step of `second` is step `from_step` of `first`. It raises ValueError if a record is not
    whole, if one run ended before the other, or if not all of their common steps can be compared.
    """
    __tracebackhide__ = True
    comparison = compare(first, second, from_step)
    if comparison.status == "different":
        raise AssertionError(comparison.report)
    if comparison.status == "incomplete":
        raise ValueError(comparison.report)


def compare(first: Folder, second: Folder, from_step: int) -> Comparison:
    if type(from_step) is not int or from_step < 1:
        raise ValueError(f"from_step must be a whole number of at least 1, not {from_step!r}")
    a, b = Record(first), Record(second)
    if a.steps < from_step or not b.steps:
        start = f", of which the first would be step {from_step}" if from_step > 1 else ""
        raise ValueError(
            f"The records have no step in common: {a.name} has {a.steps}, and {b.name} has {b.steps}{start}."
        )
    found = _compare_common_steps(a, b, from_step)
    lines = [found.report]
    if found.status in ("identical", "same"):
        ends, last = ((a, a.steps), (b, b.steps + from_step - 1)), found.last_step
        if all(each.limit or end > last for each, end in ends):
            cut = next(each for each, end in ends if end == last)
            return _incomplete(a, b, from_step, last, f"{cut.name} stops there, at its limit of {cut.limit}.")
        for (longer, end), (shorter, _) in ends, ends[::-1]:
            if end > last and shorter.is_whole_run:
                why = f"{shorter.name} ended there, but {longer.name} goes on to step {end}."
                return _incomplete(a, b, from_step, last, why)
            if end > last:
                lines.append(f"{longer.name} goes on to step {end}, which is not compared.")
                if shorter.is_whole_run is None:
                    lines.append(
                        f"A record of version 1 does not say whether {shorter.name} ended on purpose."
                    )
    lines += [f"{each.name} was recorded on emulated GPUs." for each in (a, b) if each.backend == "emulated"]
    return replace(found, report="\n".join(lines))


def compare_restart(straight: Path, restarted: Path) -> tuple[int | None, str | None]:
    """The step of `straight` at which `restarted` began, and how it differs from there on, if it does.

    The restart may have been killed in mid-step. If it took no step, both are None.
    """
    a, b = Record(straight, "the straight run"), Record(restarted, "the restart")
    b.keep_finished_steps()
    if not b.steps:
        return None, None
    gaps = weights_apart(a, b)
    nearest = min(gaps.values(), default=0)
    starts = [step for step, gap in gaps.items() if gap <= nearest] or [1]
    # Several steps begin with the same weights if the learning rate is 0.
    found = max(
        (_compare_common_steps(a, b, start) for start in starts),
        key=lambda each: (each.status != "different", each.last_step - each.first_step),
    )
    if found.difference:
        what, _, fact, cause = found.difference
        return found.first_step, f"at step {found.last_step + 1} {what}. {_sentence(fact)} {cause}"
    if found.status == "incomplete":
        return (
            found.first_step,
            f"after step {found.last_step} it cannot be compared: {found.report.splitlines()[1]}",
        )
    if (extra := found.first_step - 1 + b.steps - a.steps) > 0 and a.is_whole_run:
        return (
            found.first_step,
            f"it takes {counted(extra, 'step')} after step {a.steps}, at which the job ends.",
        )
    return found.first_step, None


def _compare_common_steps(a: Record, b: Record, first: int) -> Comparison:
    comparer, shift = Comparer(resumed=first > 1), first - 1
    last = min(a.steps, b.steps + shift)
    for step in range(first, last + 1):
        ours, theirs = a.updates(step), b.updates(step - shift)
        if len(ours) != len(theirs):
            ours, theirs = a.updates(step, as_one=True), b.updates(step - shift, as_one=True)
        for pair in zip(ours, theirs, strict=True):
            if difference := next(comparer.differences(*pair), None):
                own = f" (its step {step - shift})" if shift else ""
                headline = f"{b.name} differs from {a.name}{own}: at step {step} {difference.what}."
                report = f"{headline}\n\n  {_sentence(difference.fact)}\n\n{difference.cause}"
                return Comparison("different", first, step - 1, report, difference)
        if comparer.not_finite:
            why = f"At step {step} both runs make NaN of {comparer.not_finite}, so a fault could not show."
            return _incomplete(a, b, first, step - 1, why)
        if step > first and comparer.allowance.is_too_loose:
            why = "By then rounding has carried the runs so far apart that a fault could not show."
            return _incomplete(a, b, first, step - 1, why)
    how = "bit for bit" if comparer.identical else "within rounding"
    report = f"{_agreement(a, b, first, last)}, {how}."
    return Comparison("identical" if comparer.identical else "same", first, last, report)


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _agreement(a: Record, b: Record, first: int, last: int) -> str:
    steps = f"steps {first} to {last}" if last > first else f"step {last}"
    return f"{b.name} trains as {a.name} does in {steps}"


def _incomplete(a: Record, b: Record, first: int, last: int, why: str) -> Comparison:
    lines = [f"No full answer: {b.name} cannot be compared with {a.name}.", why]
    if last >= first:
        lines[0] = f"No full answer: {_agreement(a, b, first, last)}, but later steps cannot be compared."
        lines.append(f"To compare only these, record with record_steps={last} or --record-steps.")
    return Comparison("incomplete", first, last, "\n".join(lines))
