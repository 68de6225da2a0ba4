"""The rules on one rank's loaders: their order from epoch to epoch, and their workers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from harness.training.rules.rule import Fault, RankRule
from harness.training.rules.samples import Pass
from harness.training.snapshot import Epoch, Snapshot

_MOST_DATASETS = 4096  # for a program that makes one at every step


@dataclass
class _Order:
    epoch: Epoch
    earlier: Epoch | None = None  # the last pass over the same dataset, if it was more than a warm-up
    steps: int = 0
    samples: int = 0
    is_again: bool = False


class SamplerReshuffle(RankRule):
    name, holds = "sampler-reshuffle", "A sampler that shuffles has a new order for each epoch."

    def __init__(self) -> None:
        self._orders: dict[tuple[int, int, int, int | None], _Order] = {}

    def step(self, rank: int, snapshot: Snapshot) -> Iterator[Fault]:
        seen = set()
        for read in snapshot.drawn:
            if (epoch := read.epoch) is None:
                continue
            key = rank, snapshot.optimizer, epoch.dataset, epoch.size
            order = self._orders.pop(key, None) or _Order(epoch)
            if order.epoch.number != epoch.number:
                was_real = order.steps > 1 or order.samples >= (epoch.length or 1) or order.is_again
                order = _Order(epoch, order.epoch if was_real else None, is_again=True)
            self._orders[key] = order
            order.epoch, order.samples = epoch, order.samples + len(read.samples)
            order.steps += epoch.number not in seen
            seen.add(epoch.number)
            if order.earlier and epoch.order is not None:
                self.checked = True
                if order.earlier.order == epoch.order:
                    yield self._fault(rank, snapshot, epoch)
        if len(self._orders) > _MOST_DATASETS:
            del self._orders[next(iter(self._orders))]

    def _fault(self, rank: int, snapshot: Snapshot, epoch: Epoch) -> Fault:
        advice = "Call sampler.set_epoch(epoch) before each epoch's loop."
        if not epoch.split:
            advice += " If it has no such method, do not seed its generator alike before each epoch."
        facts = (f"Both have {epoch.split}.",) if epoch.split else ()
        what = "a new epoch has the same order as the last"
        return self.fault(snapshot, [rank], what, advice, facts=facts, sites=(("epoch", epoch.site),))


class WorkerSplit(RankRule):
    name, holds = "worker-split", "The workers of a loader read different samples."

    def __init__(self) -> None:
        self._passes: dict[tuple[int, object], Pass] = {}
        self._repeats: Counter[tuple[int, int]] = Counter()

    def step(self, rank: int, snapshot: Snapshot) -> Iterator[Fault]:
        for read in snapshot.drawn:
            if read.worker is None or read.epoch is None or not read.samples:
                continue
            self.checked, current = True, self._passes.get((rank, read.source))
            if current is None or current.epochs[rank].number != read.epoch.number:
                yield from self._judge(rank, current)
                current = self._passes[rank, read.source] = Pass(snapshot, {rank: read.epoch})
            current.add(read.worker, read.samples)
            if len(set(read.samples)) > 1 and list(current.latest.values()).count(read.samples) > 1:
                self._repeats[rank, read.epoch.number] += 1
                if self._repeats[rank, read.epoch.number] > 1:
                    yield from self._judge(rank, current, "Their batches are the same.")

    def _judge(self, rank: int, current: Pass | None, fact: str | None = None) -> Iterator[Fault]:
        if current and (fact := fact or current.overlap("worker")):
            advice = (
                "Each worker has a whole copy of an IterableDataset. In its __iter__, take this worker's "
                "share, by torch.utils.data.get_worker_info()."
            )
            what, sites = "a loader's workers read the same samples", (("epoch", current.epochs[rank].site),)
            yield self.fault(current.first, [rank], what, advice, facts=(fact,), sites=sites)

    def end(self) -> Iterator[Fault]:
        for (rank, _), current in self._passes.items():
            yield from self._judge(rank, current)


class WorkerRng(RankRule):
    name, holds = "worker-rng", "The workers of a loader do not repeat each other's random numbers."

    def step(self, rank: int, snapshot: Snapshot) -> Iterator[Fault]:
        for epoch in (read.epoch for read in snapshot.drawn if read.epoch):
            self.checked |= epoch.workers > 1
            if epoch.same_rng:
                what = f"a loader's workers draw the same random numbers from {epoch.same_rng}"
                advice = "Each has the same RNG state. In worker_init_fn, seed it by torch.initial_seed()."
                yield self.fault(snapshot, [rank], what, advice, sites=(("epoch", epoch.site),))
