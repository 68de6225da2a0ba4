"""Records of version 1 still open, and compare with each other and with new ones."""

import functools
import json
from pathlib import Path

import pytest

import harness
from harness.training.diff import compare
from tests.training.version1.train import train

OLD = Path(__file__).parent / "version1"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    new = tmp_path_factory.mktemp("new")
    harness.run(functools.partial(train, "two"), world_size=2, record=new, backend="gloo")
    return {"new": new} | {name: OLD / name for name in ("one", "two", "halved", "dummy")}


def test_the_stored_records_are_of_version_1(folders):
    versions = [json.loads((folder / "record.json").read_text())["version"] for folder in folders.values()]
    assert versions == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("names", ["one two", "one dummy", "one new", "new one", "two new", "dummy new"])
def test_the_same_training_is_the_same(folders, names):
    found = compare(*map(folders.get, names.split()), from_step=1)
    assert (found.status in ("same", "identical"), found.last_step) == (True, 2), found.report


@pytest.mark.parametrize(
    ("names", "size"), [("one halved", "half"), ("new halved", "half"), ("halved new", "twice")]
)
def test_a_difference_still_shows(folders, names, size):
    with pytest.raises(AssertionError, match=f"at step 1 the gradients are {size} as large"):
        harness.assert_same_training(*map(folders.get, names.split()))
