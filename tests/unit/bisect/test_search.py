"""The search and its report, on histories that are only lists of verdicts."""

import pytest
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from harness.bisect import report
from harness.bisect.model import BisectError, Outcome, Revision, Step
from harness.bisect.releases import Halving, between
from harness.bisect.search import search, start_walk

DETAILS = {"good": "", "bad": "test_it\nValueError: no", "skip": "it cannot be installed"}


class Numbers:
    def precedes(self, first, second):
        return int(first) < int(second)

    def walk(self, old, new):
        return Halving([str(number) for number in range(int(old), int(new) + 1)])

    def describe(self, revision):
        return Revision(revision)


def run(verdicts, fixed=False, runs=1):
    def test(revision, place, every_run, bad_end):
        verdict = verdicts[int(revision)]
        outcome = Outcome(verdict, DETAILS[verdict])
        return Step(revision, outcome, runs, int(verdict == "bad"), 1, 1, f"{revision}.log")

    ends = ["0", str(len(verdicts) - 1)]
    good, bad = reversed(ends) if fixed else ends
    return search(Numbers(), start_walk(Numbers(), good, bad, fixed=fixed), good, bad, test, fixed=fixed)


def text(result):
    return report.result_text(result, lambda revision: f"step {revision}")


@given(st.lists(st.booleans(), max_size=40), st.lists(st.booleans(), max_size=40), st.booleans())
def test_candidates_are_exactly_what_the_skips_hide(old_skips, new_skips, fixed):
    old, new = ("bad", "good") if fixed else ("good", "bad")
    middle = ["skip" if skip else old for skip in old_skips] + ["skip" if skip else new for skip in new_skips]
    verdicts = [old, *middle, new]
    last_old = max(index for index, verdict in enumerate(verdicts) if verdict == old)

    result = run(verdicts, fixed)

    assert [int(each.id) for each in result.candidates] == list(range(last_old + 1, verdicts.index(new) + 1))
    assert (result.status == "found") == (len(result.candidates) == 1)
    assert len({step.revision for step in result.steps}) == len(result.steps)


@given(st.integers(1, 200), st.integers(1, 200))
def test_steps_are_logarithmic(goods, bads):
    assert len(run(["good"] * goods + ["bad"] * bads).steps) <= 2 + (goods + bads - 2).bit_length()


@pytest.mark.parametrize(
    ("good", "bad", "fixed", "words"),
    [("1", "1", False, "the same"), ("2", "1", False, "add --fixed"), ("1", "2", True, "drop --fixed")],
)
def test_ends_in_the_wrong_order_are_refused(good, bad, fixed, words):
    with pytest.raises(BisectError, match=words):
        start_walk(Numbers(), good, bad, fixed=fixed)


def test_pre_releases_count_only_if_an_end_is_one():
    versions = [Version(name) for name in ("1", "2rc1", "2", "3rc1", "3")]
    assert between(versions, Version("1"), Version("3")) == ["2"]
    assert between(versions, Version("1"), Version("3rc1")) == ["2rc1", "2"]


def test_report_of_hidden_answer():
    assert_expected_inline(
        text(run(["good", "skip", "bad", "bad"])),
        """\
Skips hide the answer. The first bad revision is one of these 2:

  1
      skipped: it cannot be installed
  2
      bad

Failure at 2:
  test_it
  ValueError: no

Log: 2.log
Again: step 2""",
    )


def test_report_of_a_flaky_fault_that_was_fixed():
    assert_expected_inline(
        text(run(["bad", "bad", "good"], fixed=True, runs=4)),
        """\
First fixed release: 2

Failure at 1:
  test_it
  ValueError: no

The bad end failed 1 of 4 runs, and the good end failed 0 of 4 runs.

Note: At the bad end's rate, a bad revision passes all 4 runs 32% of the time. Raise --repeat to be surer.

Log: 1.log
Again: step 1""",
    )


def test_report_of_an_end_that_cannot_be_tested():
    assert_expected_inline(
        text(run(["skip", "good", "bad"])),
        """\
The "good" revision 0 cannot be tested: it cannot be installed

Log: 0.log
Again: step 0""",
    )
