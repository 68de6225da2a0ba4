"""The vector clocks against an oracle that searches the graph of the same events for a path."""

from collections import Counter, defaultdict

from hypothesis import given
from hypothesis import strategies as st

from harness.files.events import Event
from harness.files.races import Races

RANKS = range(3)
ranks, files = st.sampled_from(RANKS), st.sampled_from(["/a", "/b"])
steps = st.one_of(
    st.tuples(st.sampled_from(["write", "read"]), ranks, files, st.booleans()),
    st.tuples(st.just("join"), ranks),
    st.tuples(st.just("collective"), st.sets(ranks, min_size=2), st.sets(ranks)),  # members; who waits
    st.tuples(st.sampled_from(["set", "get", "locked"]), ranks, st.sampled_from("xy")),
)


class Run:
    """The log of a program, and each event's direct causes."""

    def __init__(self, program):
        self.events, self.causes = [], defaultdict(set)
        self._last, self._positions, self._given = {}, Counter(), defaultdict(list)
        for rank in RANKS:
            self.log(rank, "rank", rank, "job")
        for name, *arguments in program:
            getattr(self, name)(*arguments)
        for rank in RANKS:  # a read is judged at its actor's next event
            self.log(rank, "step"), self.log(rank, "step", background=True)

    def log(self, rank, kind, number=0, path="", other="", background=False, after=()):
        serial = len(self.events) + 1
        self.events.append(Event(serial, kind, 100 + rank, background, number, path, other, f"line {serial}"))
        self.causes[serial] = {*after, self._last.get((rank, background)), self._last.get((rank, False))} - {
            None
        }
        self._last[rank, background] = serial
        return serial

    def write(self, rank, path, background):
        self._given[path] = [self.log(rank, "write", 1, path, background=background)]

    def read(self, rank, path, background):
        """Whatever follows a read follows the write that it saw."""
        self.log(rank, "read", 0, path, background=background)
        self.log(rank, "step", background=background, after=self._given[path])

    def join(self, rank):
        self.log(rank, "join", after=[self._last.get((rank, True))])

    def collective(self, members, waiting):
        self._positions[channel := str(sorted(members))] += 1
        gives = [self.log(rank, "give", self._positions[channel], channel) for rank in members]
        for rank in members & waiting:
            self.log(rank, "take", self._positions[channel], channel, str(len(members)), after=gives)

    def set(self, rank, key):
        self._given[key].append(self.log(rank, "give", 0, key))

    def get(self, rank, key):
        self.log(rank, "take", 0, key, after=self._given[key])

    def locked(self, rank, name):
        self.log(rank, "lock", 0, path := f"/lock-{name}", after=self._given[path])
        self.write(rank, f"/guarded-{name}", False)
        self._given[path].append(self.log(rank, "unlock", 0, path))

    def races(self):
        past = {}
        for serial in sorted(self.causes):
            past[serial] = self.causes[serial].union(*(past[cause] for cause in self.causes[serial]))
        accesses = [event for event in self.events if event.kind in ("read", "write")]
        return {
            (first.serial, second.serial)
            for second in accesses
            for first in accesses[: accesses.index(second)]
            if first.path == second.path and first.pid != second.pid and "write" in (first.kind, second.kind)
            if first.serial not in past[second.serial]
        }


@given(st.lists(steps, max_size=25))
def test_the_detector_reports_only_races_and_misses_no_racing_access(program):
    run, detector = Run(program), Races()
    for event in run.events:
        detector.add(event)
    found = {(race.earlier.event.serial, race.later.event.serial) for race, _ in detector.found()}
    assert found <= run.races()
    # Of an actor's earlier accesses it keeps only the last.
    assert {later for _, later in found} == {later for _, later in run.races()}
