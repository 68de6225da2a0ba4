"""Compares two records, step by step."""

import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from harness.training.record.differences import Difference, Lane
from harness.training.record.reading import Record
from harness.training.record.rounding import TOO_LOOSE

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
    whole, if the two have no step in common, or if not all of their common steps can be compared.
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
    a, b, shift = Record(first), Record(second), from_step - 1
    if (last := min(a.steps, b.steps + shift)) < from_step:
        raise ValueError(
            f"The records have no step in common: {a.name} has {a.steps}, and {b.name} has {b.steps}"
            f"{f', of which the first would be step {from_step}' * bool(shift)}."
        )
    caveats = [f"{each.name} was recorded on emulated GPUs." for each in (a, b) if each.backend == "emulated"]
    lanes: dict[int, Lane] = defaultdict(lambda: Lane(resumed=bool(shift)))
    for step in range(from_step, last + 1):
        if difference := _difference(a, b, step, shift, lanes):
            what, _, fact, cause = difference
            own = f" (its step {step - shift})" * bool(shift)
            headline = f"{b.name} differs from {a.name}{own}: at step {step} {what}."
            report = "\n".join([headline, "", f"  {fact[0].upper()}{fact[1:]}", "", cause, *caveats])
            return Comparison("different", from_step, step - 1, report, difference)
        if step > from_step and any(lane.allowance.share > TOO_LOOSE for lane in lanes.values()):
            why = "By then rounding has carried the runs so far apart that a fault could not show."
            return _incomplete(a, b, from_step, step - 1, [why, *caveats])
    ends = (a, a.steps), (b, b.steps + shift)
    if all(record.limit or end > last for record, end in ends):
        why = next(
            f"{each.name} stops there, at its limit of {each.limit}." for each, end in ends if end == last
        )
        return _incomplete(a, b, from_step, last, [why, *caveats])
    exact = all(lane.identical for lane in lanes.values())
    lines = [f"{_agreement(a, b, from_step, last)}, {'bit for bit' if exact else 'within rounding'}."]
    lines += [
        f"{each.name} goes on to step {end}, which is not compared." for each, end in ends if end > last
    ]
    return Comparison("identical" if exact else "same", from_step, last, "\n".join(lines + caveats))


def _difference(a: Record, b: Record, step: int, shift: int, lanes: dict[int, Lane]) -> Difference | None:
    ours, theirs = a.optimizers(step), b.optimizers(step - shift)
    if len(ours) != len(theirs):
        fact = f"{len(ours)} step in {a.name}, and {len(theirs)} in {b.name}."
        cause = "One run skips a step, or has another optimizer."
        return Difference("the number of optimizers differs", None, f"Of them, {fact}", cause)
    for one, other in zip(ours, theirs, strict=True):
        if found := next(lanes[one].differences(a.update(step, one), b.update(step - shift, other)), None):
            return found
    return None


def _agreement(a: Record, b: Record, first: int, last: int) -> str:
    return f"{b.name} trains as {a.name} does in " + (
        f"steps {first} to {last}" if last > first else f"step {last}"
    )


def _incomplete(a: Record, b: Record, first: int, last: int, why: list[str]) -> Comparison:
    headline = f"No full answer: {_agreement(a, b, first, last)}, but later steps cannot be compared."
    advice = f"To compare only these, record with record_steps={last} or --record-steps."
    return Comparison("incomplete", first, last, "\n".join([headline, *why, advice]))
