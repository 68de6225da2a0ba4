"""Two states may share a restart only if it could not have told them apart."""

from pathlib import PurePath

import pytest

from harness.crash.footprint import trace
from harness.crash.states import FOLDER
from harness.files.events import Event

SAVE, READ = ("truncate", "/out/new/model"), ("read", "/out/new/model")
PUBLISH = "rename", "/out/step-2", "/out/new"


@pytest.mark.parametrize(
    ("restart", "tells_apart"),
    [
        ([], False),
        ([READ], True),
        ([SAVE, READ], False),
        ([SAVE, PUBLISH], False),
        ([READ, SAVE, PUBLISH], True),
        ([("create", "/out/new/model", "updates")], True),
        ([("create", "/out/new/model", "appends")], False),
        ([("create", "/out/new/model", "appends"), READ], True),
        ([PUBLISH], True),
        ([("truncate", "/out/new/optimizer"), PUBLISH], True),
        ([("reopen", "/out/new/model", "appends"), PUBLISH], True),
        ([("reopen", "/out/new/model"), PUBLISH], False),
        ([PUBLISH, ("mkdir", "/out/new"), SAVE, ("rename", "/out/step-3", "/out/new")], True),
    ],
)
def test_a_half_written_file_matters_unless_it_is_overwritten_first(restart, tells_apart):
    events = [Event(0, kind, 1, False, 0, *paths) for kind, *paths in restart]
    footprint, _ = trace(events, PurePath("/out"))
    half, whole = (
        footprint.view({"/out": FOLDER, "/out/new": FOLDER, "/out/new/model": data}) for data in ("a", "ab")
    )
    assert (half != whole) is tells_apart
