"""GPU memory that grows from step to step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from harness._util.frames import Site
from harness._util.wording import in_units
from harness.emulation.usage import Holdings
from harness.training.rules.rule import Fault, RankRule
from harness.training.snapshot import Snapshot

_LEAST_STEPS = 8  # fewer cannot tell a leak from a warm-up
_MOST_LINES = 3


@dataclass
class _Growth:
    """Of what one line has allocated, since the number of its blocks last fell."""

    blocks: int = 0
    rises: list[tuple[int, int]] = field(default_factory=list)  # each step that added one, and the bytes then

    def add(self, step: int, blocks: int, size: int) -> None:
        if blocks < self.blocks:
            self.rises.clear()
        elif blocks > self.blocks:
            self.rises.append((step, size))
        self.blocks = blocks

    def per_step(self, steps: int) -> float:
        """Nothing, unless it grew in each quarter of the run but the first. A full queue has stopped."""
        late = [(step, size) for step, size in self.rises if step > steps / 4]
        if len({(step * 4 - 1) // steps for step, _ in late}) < 3:
            return 0
        return max((late[-1][1] - late[0][1]) / (late[-1][0] - late[0][0]), 0)


class SteadyMemory(RankRule):
    """It counts blocks and not bytes, as a longer batch makes the same blocks larger."""

    name, holds = "steady-memory", "No line's tensors pile up on an emulated GPU from step to step."

    def __init__(self) -> None:
        self._lines: dict[int, dict[Site, _Growth]] = defaultdict(lambda: defaultdict(_Growth))
        self._latest: dict[int, Snapshot] = {}

    def step(self, rank: int, snapshot: Snapshot) -> Iterator[Fault]:
        held: Holdings | None = snapshot.probes.get(self.name)
        if held and (rank not in self._latest or snapshot.step > self._latest[rank].step):
            self._latest[rank], lines = snapshot._replace(marks={}), self._lines[rank]
            self.checked |= snapshot.step >= _LEAST_STEPS
            for site in lines.keys() | held.by_line.keys():
                lines[site].add(snapshot.step, *held.by_line.get(site, (0, 0)))
        yield from ()

    def end(self) -> Iterator[Fault]:
        leaks = {rank: found for rank in sorted(self._latest) if (found := self._leaks(rank))}
        for rank, rates in leaks.items():
            snapshot, rate = self._latest[rank], sum(rates.values())
            full_at = snapshot.step + max(int(snapshot.probes[self.name].spare / rate), 0) + 1
            yield self.fault(
                snapshot,
                [other for other in leaks if leaks[other].keys() == rates.keys()],
                f"GPU memory grows by {in_units(int(rate))} a step, and would run out near step {full_at:,}",
                "Something keeps these tensors, often a loss that is summed or listed with its graph. "
                "Keep loss.detach() or loss.item(), and move results that you collect to the CPU.",
                sites=tuple(("kept", site) for site in sorted(rates, key=lambda s: -rates[s])[:_MOST_LINES]),
            )
            return

    def _leaks(self, rank: int) -> dict[Site, float]:
        steps = self._latest[rank].step
        lines = self._lines[rank] if steps >= _LEAST_STEPS else {}
        return {site: rate for site, growth in lines.items() if (rate := growth.per_step(steps))}
