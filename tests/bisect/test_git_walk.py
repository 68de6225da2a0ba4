"""git's bisect as we drive it, on random histories with merges and skips."""

import random

import pytest

from harness.bisect.commits import Commits
from tests.bisect.toys import PASSES


@pytest.mark.parametrize("seed", range(6))
def test_culprit_is_always_a_candidate_and_the_only_one_that_is_not_skipped(bench, tmp_path, seed):
    rng = random.Random(seed)
    root = bench.commit(PASSES)
    ancestors = {root: {root}}
    for number in range(12):
        parents = set(rng.choices(list(ancestors)[-3:], k=2))
        options = [word for parent in sorted(parents) for word in ("-p", parent)]
        commit = bench.git("commit-tree", "-m", str(number), *options, "HEAD^{tree}")
        ancestors[commit] = {commit}.union(*(ancestors[parent] for parent in parents))
    new = commit
    culprit = rng.choice([each for each in ancestors if each in ancestors[new] - {root}])
    old = rng.choice([each for each in ancestors if culprit not in ancestors[each]])
    skipped = {each for each in ancestors if rng.random() < 0.1 * (seed % 6)} - {old, new}

    walk = Commits(bench.repo, [], [], tmp_path).walk(old, new)
    tested = {new}
    while commit := walk.next():
        tested.add(commit)
        walk.mark(commit, "skip" if commit in skipped else "new" if culprit in ancestors[commit] else "old")

    candidates = walk.candidates()
    assert culprit in candidates
    assert set(candidates) <= tested
    assert set(candidates[:-1]) <= skipped
