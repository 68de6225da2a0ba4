"""Writes a run as a Chrome trace, with a track for each rank. It streams, so memory stays flat."""

import json
from pathlib import Path
from typing import Any

from harness._util import clock
from harness._util.frames import place
from harness.hangs.records import Span


class Trace:
    def __init__(self, path: Path, world_size: int, backend: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w", encoding="utf-8")
        self._file.write(f'{{"otherData": {json.dumps({"backend": backend})}, "traceEvents": [')
        self._separator = "\n"
        self._start = clock.now()
        self._inside: dict[tuple[int, int], Span] = {}
        self._thread_numbers: dict[tuple[int, int], int] = {}
        for rank in range(world_size):
            self._write(ph="M", name="process_name", pid=rank, tid=0, args={"name": f"rank {rank}"})
            self._write(ph="M", name="process_sort_index", pid=rank, tid=0, args={"sort_index": rank})

    def add(self, rank: int, span: Span) -> None:
        self._leave((rank, span.thread), span.time, finished=True)
        if span.name:
            self._inside[rank, span.thread] = span

    def close(self) -> None:
        for thread in list(self._inside):
            self._leave(thread, clock.now(), finished=False)
        self._file.write("\n]}\n")
        self._file.close()

    def _leave(self, thread: tuple[int, int], end: float, finished: bool) -> None:
        if span := self._inside.pop(thread, None):
            self._write(
                ph="X",
                name=span.name,
                cat=span.group,
                pid=thread[0],
                tid=self._thread_numbers.setdefault(thread, 100_000 + len(self._thread_numbers)),
                ts=round((span.time - self._start) * 1e6),
                dur=max(0, int((end - span.time) * 1e6) - 1),  # rounding must not overlap neighbours
                args={"group": span.group, "line": place(span.site), "finished": finished},
            )

    def _write(self, **event: Any) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"
