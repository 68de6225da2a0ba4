"""Follows a run's log of files as it grows, and turns the races in it into findings."""

from collections.abc import Iterator

from harness._util import known_races, places
from harness._util.errors import FileRace, Finding, GpuWarning
from harness.files import report
from harness.files.events import Log
from harness.files.order import Rank
from harness.files.races import Race, Races
from harness.runtime.nodes import Nodes
from harness.runtime.options import Options


class FileWatch:
    def __init__(self, nodes: Nodes, options: Options) -> None:
        self._log = Log(nodes.log_folder) if nodes.logs_files else None
        self._races, self._options, self._frees = Races(), options, not nodes.tracing
        self._told: dict[object, Finding] = {}
        self.importers: set[int] = set()  # the processes that have imported torch

    def poll(self) -> Iterator[tuple[Rank, Finding]]:
        if not self._log:
            return
        has_news = False
        for event in self._log.read():
            if event.kind == "imports torch":
                self.importers.add(event.pid)
            if has_news := self._options.file_races != "off":
                self._races.add(event)
        for race, ranks in self._races.found() if has_news else ():
            if finding := self._finding(race, ranks):
                yield from ((rank, finding) for rank in ranks)
        if self._frees:
            self._log.free()

    def _finding(self, race: Race, ranks: tuple[Rank, Rank]) -> Finding | None:
        """The same two lines are reported once, whichever ranks and paths they have."""
        if report.is_in_a_librarys_cache(race):
            return None
        lines = frozenset(report.lines_of(side.stack) for side in (race.earlier, race.later))
        if any(places.matches(self._options.ignore_race, *frame[:2]) for side in lines for frame in side):
            return None
        what, detail = report.words(race, ranks)
        if known := known_races.find(known_races.ON_FILES, (side[0] for side in lines if side)):
            return self._told.setdefault(known[0], known[0].finding(what, known[1]))
        kind = FileRace if self._options.file_races == "error" else GpuWarning
        return self._told.setdefault(lines, Finding(kind, "FileRace", what, detail))
