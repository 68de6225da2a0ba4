"""How often the audit finds a planted fault, and that it raises no false alarm."""

import re

import harness
from tests.training.recipes import LOOPS, by_hand, language, vision  # noqa: F401 (they fill LOOPS)


def verdict(loop):
    """The rule that was broken, or else the first line of what was raised. None is a pass."""
    try:
        harness.run(loop.program, world_size=loop.ranks, audit=True, backend="gloo")
    except harness.TrainingFault as fault:
        rule = re.search(r'audit_skip="(.+?)"', str(fault))
        return rule[1] if rule else str(fault).splitlines()[0]
    return None


def test_nine_faults_in_ten_are_found_by_the_right_rule():
    faulty = [loop for loop in LOOPS if loop.rules]
    missed = {loop.name: found for loop in faulty if (found := verdict(loop)) not in loop.rules}
    print(f"found {len(faulty) - len(missed)} of {len(faulty)}; missed: {missed}")
    assert len(faulty) >= 50
    assert len(missed) <= len(faulty) / 10, missed


def test_no_correct_loop_raises_an_alarm():
    correct = [loop for loop in LOOPS if not loop.rules]
    assert len(correct) >= 50
    assert {loop.name: found for loop in correct if (found := verdict(loop))} == {}
