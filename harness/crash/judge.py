"""Which restarts to make, and whether each goes on from where it should."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from harness.crash import NoAnswer
from harness.crash.history import PAGE, Change, Data, Version
from harness.crash.restarts import Restart, Restarts, Trouble
from harness.crash.states import Cut, Kill, States, contains

MOST_RESTARTS = 200
_LEAST_STEPS = 3  # a lost optimizer or scheduler shows in the second
_RUN_TO_THE_END = 4  # the first restarts: a lost place in the data may show only in the next epoch


class Failure(NamedTuple):
    point: int
    kill: Kill
    restart: Restart
    due: int  # the step from which it should have gone on, at the least


class Judge:
    def __init__(
        self, states: States, restarts: Restarts, resume_words: tuple[str, ...], progress: Callable[[], None]
    ) -> None:
        self._states, self._restarts, self._words = states, restarts, resume_words
        self._progress = progress
        versions = dict.fromkeys(data.version for change in states.changes for data in change.data.values())
        self._saved = [each.begun_by for each in versions if each and each.begun_by and _is_binary(each)]
        self._saved = [change for change in self._saved if change.step and change in states.past]
        saves = sorted({0, *(change.step for change in self._saved)})
        # Far enough for the next save, which may trip over what the kill has left.
        self._steps = max([_LEAST_STEPS, *(later - step + 1 for step, later in pairwise(saves))])
        self._due: dict[Cut, int] = {}
        self._words_work_from = states.nothing
        self.failures: list[Failure] = []
        self.tried = self.untried = 0

    def _restart(self, kill: Kill, words: tuple[str, ...]) -> Restart:
        self._progress()
        steps = self._steps if self._restarts.count >= _RUN_TO_THE_END else None
        return self._restarts.known(kill, words) or self._restarts.run(kill, words, steps)

    def learn(self) -> None:
        """Whether the job repeats, and how far each finished save has brought it."""
        states = self._states
        again = self._restart(Kill(states.nothing), ())
        if again.trouble or again.first_step != 1:
            raise NoAnswer(
                "The job does not repeat: run again with the folder empty, it does not train as it did, so "
                "a restart has nothing to be compared with. Seed it, and have it save only into that folder. "
                f"{again.detail}".strip()
            )
        found = {cut: self._restart(Kill(cut), self._words) for cut in states.between_saves}
        self._due = {
            cut: restart.first_step
            for cut, restart in found.items()
            if not restart.trouble and not self._quits_early(cut, restart)
        }
        resumed = [cut for cut, step in self._due.items() if step > 1]
        read = {cut: self._lines_behind(cut, restart) for cut, restart in found.items()}
        checkpoints = [
            each for each in self._saved if any(each.event.stack in lines for lines in read.values())
        ]
        if not (resumed or self._saved):
            raise NoAnswer("The job saves no checkpoint there as it trains, and no restart resumes.")
        ends = {change: self._end_of(change) for change in checkpoints or ([] if resumed else self._saved)}
        for change, end in ends.items():
            before = self._due.get(states.until(change.step - 1), 0)
            is_passed_over = not resumed or (end and change.event.stack in read[end])
            if end and is_passed_over and self._due.get(end, before + 1) <= min(before, change.step):
                self._due[end] = max(before + 1, 0 if change.actor.background else change.step + 1)
        if found[states.nothing].trouble:  # the words for a restart need something to resume from
            self._words_work_from = min(
                [*resumed, *filter(None, ends.values())], key=sum, default=states.nothing
            )

    def _end_of(self, change: Change) -> Cut | None:
        """A moment by which the save that began this file is surely over."""
        if not change.actor.background:
            return self._states.until(change.step)
        alike = [each.step for each in self._saved if each.event.stack == change.event.stack]
        return self._states.between_saves[-1] if change.step == max(alike) else None

    def _lines_behind(self, cut: Cut, restart: Restart) -> set[str]:
        """The stacks that wrote what it read."""
        tree = self._states.tree(Kill(cut))
        versions = [data.version for path in restart.read if isinstance(data := tree.get(path), Data)]
        return {version.begun_by.event.stack for version in versions if version and version.begun_by}

    def _quits_early(self, cut: Cut, restart: Restart) -> bool:
        reached = max((change.step for change in self._states.last_in(cut)), default=0)
        return restart.first_step > self._states.history.steps > reached

    def has_only_one_save(self) -> bool:
        """Then no kill inside a save was tried with the words for a restart."""
        start = self._words_work_from
        return any(start) and all(self._states.has(start, change) for change in self._saved)

    def try_all(self, points: dict[int, Kill]) -> None:
        extremes = self._states.extremes()
        in_turn = sorted(points.items(), key=lambda point: point[1].cut not in extremes)
        for point, kill in in_turn:
            self._try(point, kill)
        self.failures.sort()

    def _try(self, point: int, kill: Kill) -> None:
        words = self._words if contains(kill.cut, self._words_work_from) else ()
        if self._restarts.count >= MOST_RESTARTS and not self._restarts.known(kill, words):
            self.untried += 1
            return
        restart = self._restart(kill, words)
        self.tried += 1
        due = max((step for cut, step in self._due.items() if contains(kill.cut, cut)), default=1)
        if not restart.trouble and self._quits_early(kill.cut, restart):
            restart = replace(
                restart, trouble=Trouble.FAILS, detail="It ends without a step, with steps left."
            )
        elif not restart.trouble and restart.first_step < due:
            restart = replace(restart, trouble=Trouble.FALLS_BACK)
        if restart.trouble:
            self.failures.append(Failure(point, kill, restart, due))


def _is_binary(version: Version) -> bool:
    """As a checkpoint is, and a log or a config is not."""
    if not version.source or not version.begun_by or version.begun_by.event.kind == "reopen":
        return False
    with version.source.open("rb") as file:
        return b"\0" in file.read(PAGE)
