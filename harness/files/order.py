"""Which events must come before which, whatever the timing. It keeps a vector clock for each actor.

A process is two actors: its main thread, and the background, which is all its other threads. A rank's
background also has its child processes. We cannot see what wakes the background, so it is taken to follow
all that the main thread has done so far. The main thread follows the background only at a join. Wherever
we must guess, we guess that there is an order, as the opposite would be a false alarm.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.files.events import Event

_REMEMBERED = 64  # changes of one giver's clock in one channel


class Actor(NamedTuple):
    pid: int
    background: bool


class Rank(NamedTuple):
    job: str
    number: int


Clock = Mapping[Actor, int]  # the serial of the last event of each that is known to be over; never changed


def merged(mine: Clock, theirs: Clock) -> Clock:
    news = {actor: serial for actor, serial in theirs.items() if serial > mine.get(actor, 0)}
    return {**mine, **news} if news else mine


@dataclass
class _Channel:
    """A group's collectives, one direction of a pair, or a key of the store."""

    given: dict[int, deque[tuple[int, Clock]]] = field(default_factory=dict)  # by pid: position and clock
    reached: dict[int, int] = field(default_factory=dict)
    newest: tuple[int, int] = (0, 0)  # how many changes it has had, and the last position with one
    taken: dict[Actor, tuple[int, int]] = field(default_factory=dict)  # `newest`, when each had it all


class Order:
    def __init__(self) -> None:
        self._clocks: dict[Actor, Clock] = defaultdict(dict)
        self._parents: dict[int, int] = {}
        self._ranks: dict[int, Rank] = {}
        self._channels: dict[tuple[str, str], _Channel] = defaultdict(_Channel)
        # A wait for a device is logged as it starts, when the peers may not have come.
        self._awaited: dict[Actor, dict[tuple[str, str], tuple[int, int]]] = defaultdict(dict)
        self._locks: dict[str, Clock] = defaultdict(dict)
        self._holders: dict[str, set[Actor]] = defaultdict(set)

    def _line_of(self, pid: int) -> list[int]:
        """The process and its ancestors, up to the first that is a rank."""
        line = [pid]
        while line[-1] not in self._ranks and (parent := self._parents.get(line[-1])) and parent not in line:
            line.append(parent)
        return line

    def rank_of(self, actor: Actor) -> Rank | None:
        return self._ranks.get(self._line_of(actor.pid)[-1])

    def actor_of(self, event: Event) -> Actor:
        owner = self._line_of(event.pid)[-1]
        if owner in self._ranks and owner != event.pid:
            return Actor(owner, True)
        return Actor(event.pid, event.background and not event.kind.startswith("device"))

    def clock(self, actor: Actor) -> Clock:
        leaders = [
            Actor(pid, background) for pid in self._line_of(actor.pid)[1:] for background in (False, True)
        ]
        for leader in [*leaders, Actor(actor.pid, False)] if actor.background else leaders:
            self._settle(leader)
            self.learn(actor, self._clocks[leader])
        self._settle(actor)
        return self._clocks[actor]

    def learn(self, actor: Actor, clock: Clock) -> None:
        self._clocks[actor] = merged(self._clocks[actor], clock)

    def stamp(self, actor: Actor, serial: int) -> Clock:
        """Count an event on a file."""
        self._clocks[actor] = {**self.clock(actor), actor: serial}
        return self._clocks[actor]

    def add(self, event: Event) -> bool:
        """False if it is not about order."""
        actor = self.actor_of(event)
        match event.kind.removeprefix("device "):
            case "give":
                self._give(self._channels[self._key(actor, event)], actor, event.number)
            case "take" if event.number:
                self._settle(actor)
                self._awaited[actor][self._key(actor, event)] = event.number, int(event.other)
            case "take":
                for given in self._channels[self._key(actor, event)].given.values():
                    self.learn(actor, given[-1][1])
            case "join":
                self.learn(actor, self.clock(Actor(actor.pid, True)))
            case "lock":  # a holder that has not let go has exited
                for holder in self._holders[event.path]:
                    self.learn(actor, self.clock(holder))
                self.learn(actor, self._locks[event.path])
                self._holders[event.path].add(actor)
            case "unlock":
                self._locks[event.path] = merged(self._locks[event.path], self.clock(actor))
                self._holders[event.path].discard(actor)
            case "born":
                self._parents[event.pid] = event.number
                self._ranks.pop(event.pid, None)
            case "rank":
                self._become_rank(event, actor)
            case _:
                return False
        return True

    def _key(self, actor: Actor, event: Event) -> tuple[str, str]:
        rank = self.rank_of(actor)
        return rank.job if rank else "", event.path

    def _become_rank(self, event: Event, so_far: Actor) -> None:
        """Its joins were not logged until now."""
        family = [each for each in self._clocks if event.pid in self._line_of(each.pid)]
        for each in so_far, *family:
            self.learn(Actor(event.pid, False), self.clock(each))
        self._ranks[event.pid] = Rank(event.path, event.number)

    def _give(self, channel: _Channel, actor: Actor, position: int) -> None:
        clock, given = self.clock(actor), channel.given.setdefault(actor.pid, deque(maxlen=_REMEMBERED))
        channel.reached[actor.pid] = position
        if not given or given[-1][1] is not clock:
            given.append((position, merged(clock, given[-1][1]) if given and not position else clock))
            channel.newest = channel.newest[0] + 1, max(channel.newest[1], position)

    def _settle(self, actor: Actor) -> None:
        awaited = self._awaited[actor]
        for key, (position, givers) in list(awaited.items()):
            channel = self._channels[key]
            if channel.taken.get(actor) != channel.newest:
                for pid, given in channel.given.items():
                    earlier = [clock for at, clock in given if at <= position]
                    if pid != actor.pid and (earlier or len(given) == _REMEMBERED):
                        self.learn(actor, earlier[-1] if earlier else given[0][1])
                if position >= channel.newest[1]:
                    channel.taken[actor] = channel.newest
            if sum(reached >= position for reached in channel.reached.values()) >= givers:
                del awaited[key]
