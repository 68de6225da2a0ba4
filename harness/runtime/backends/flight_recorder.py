"""Adds NCCL's own view of a hang, from Flight Recorder, to a report."""

import json
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from harness._util.wording import rank_table

FOLDER_SETTING = "MESH_HARNESS_REPORTS"
_MOST_ENTRIES = 3


def attach(dumps: Mapping[int, dict[str, Any]]) -> str:
    """Save the ranks' dumps, and give the paragraph that sums them up."""
    if not dumps:
        return "\n\nFlight Recorder gave no dump."
    folder = os.environ.get(FOLDER_SETTING)
    with tempfile.NamedTemporaryFile(
        "w", prefix="flight-recorder-", suffix=".json", dir=folder, delete=False
    ) as file:
        json.dump(dumps, file)
    table = rank_table({rank: _unfinished(dumps[rank]) for rank in sorted(dumps)})
    return f"\n\nFlight Recorder (the whole dump is {file.name}):\n\n{table}"


def _numbers(entry: dict[str, Any]) -> tuple[object, ...]:
    return entry.get("pg_id"), entry.get("collective_seq_id"), entry.get("p2p_seq_id")


def _unfinished(dump: dict[str, Any]) -> list[str]:
    # The calls of a batch share its numbers, and only its last entry ever changes state.
    batches = {_numbers(entry): entry for entry in dump.get("entries", ())}
    entries = [entry for entry in batches.values() if entry.get("state") != "completed"]
    return [
        f"{entry.get('profiling_name')} #{entry.get('collective_seq_id')} "
        f"on {' '.join(map(str, entry.get('process_group', ())))}: {entry.get('state')}"
        for entry in entries[:_MOST_ENTRIES]
    ] or ["nothing unfinished"]
