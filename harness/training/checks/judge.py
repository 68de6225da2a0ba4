"""How captured steps break the audit's rules or differ from one process. It starts no ranks."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

from harness.mesh.build import device
from harness.mesh.plan import REPLICATE, SHARD, TENSOR, MeshPlan
from harness.training.checks.captured import Captured
from harness.training.checks.drive import data_index
from harness.training.checks.dropout import without_dropout
from harness.training.checks.loop import data_parallel_size
from harness.training.checks.one_process import FACTOR, Expected, OneProcess
from harness.training.checks.subject import Workload
from harness.training.compare.factors import common_factor, name_factor
from harness.training.compare.pair import Pair
from harness.training.keys import BUFFER, CLIPPED, GRADIENT, LOSS, NORM, STATE, WEIGHT, Key
from harness.training.rules.replicas import EqualState, EqualWeights, ReducedGradients
from harness.training.rules.rule import TeamRule
from harness.training.update import Update

_OWN_SEEDS = (
    "The ranks built different models, and nothing made them equal. Broadcast rank 0's, or build it from "
    "one seed on every rank (seed=0 does so here)."
)
_ONE_SEED = (
    "Every rank had the same seed, so it depends on the rank in another way, such as an initialisation "
    "after sharding. Broadcast rank 0's."
)
_SAME_DRAWS = (
    "\nOne process drew the same random numbers as the ranks. Look for activation checkpointing that does "
    "not keep the RNG state."
)
_SPLIT_MATTERS = (
    "\nOne process gets the same gradients if it splits the batch as the ranks do, so the sharding is sound. "
    "Look for a loss that is not a mean over equal numbers of samples, or a layer that mixes samples."
)


def start_problems(run: Captured, built: Update, workload: Workload) -> Iterator[str]:
    if fault := run.fault(run.start, EqualWeights, EqualState, exact=True):
        yield f"{fault}\n{_OWN_SEEDS if workload.seed is None else _ONE_SEED}"
    pair = Pair(built, start := run.after(run.start))
    for key in (key for key in built.tensors if key not in built.others):
        is_cast = key in start.tensors and start.dtype(key) != built.dtype(key)
        if not is_cast and (fact := pair.difference(key, 0)):
            yield f"{fact}\nSharding must not change the values."


@dataclass(frozen=True)
class Judge:
    DRAWS: ClassVar[str] = "the model draws random numbers"

    run: Captured
    plan: MeshPlan
    workload: Workload
    dropout: bool = True
    only_if_steady: bool = False
    """Answer DRAWS for a model that draws, and judge nothing."""
    by_rank: bool = False
    """Take each rank's slice with that rank's own buffers, as is done anyway for a model that draws."""

    def first_problem(self) -> str | None:
        with nullcontext() if self.dropout else without_dropout():
            return next(self._problems(), None)

    def _problems(self) -> Iterator[str]:
        one, start = OneProcess(self.workload), self.run.start
        one.resume((before := self.run.after(start)).tensors, start)
        for step, batch in enumerate(self.workload.batches[start:], start + 1):
            if step > self.run.end:
                yield f"Step {step} was never taken."
            if (draws := one.draws(before.tensors, batch)) and self.only_if_steady:
                yield self.DRAWS
            for problem in self._one_step(one, step, before, after := self.run.after(step), batch, draws):
                yield f"At step {step} on {self.plan}, {problem}"
            before = after

    def _can_replay(self) -> bool:
        """Which numbers a mask takes depends on its shape, and on a GPU on its dtype too."""
        coarse = device().type == "cuda" and self.workload.precision is not None
        return (self.plan.degree(TENSOR) or 1) == 1 and not coarse

    def _one_step(
        self, one: OneProcess, step: int, before: Update, after: Update, batch: Any, draws: bool
    ) -> Iterator[str]:
        readers = {data_index(self.plan, rank): rank for rank in reversed(before.facts)}
        ranks = [readers[index] for index in sorted(readers)] if draws or self.by_rank else []
        expected, gradients = one.expect_backward(before, batch, ranks), after.of(GRADIENT)
        if not (replayed := not draws or self._can_replay()) and not self.dropout:
            raise ValueError(
                "The model draws random numbers even without dropout, and one process cannot draw the same "
                "ones under TP, or in a coarser precision on a GPU. Pass them in with the batch."
            )

        def blame_the_model() -> str:
            """Tell a fault of the sharding from a model that depends on how its batch is split."""
            if draws:
                return _SAME_DRAWS if self.dropout else ""
            split = one.backward(before.tensors, batch, len(readers) * self.workload.microbatches)
            alike = {key: each._replace(values=split[key]) for key, each in expected.items() if key in split}
            return "" if any(self._differences(after, alike, GRADIENT)) else _SPLIT_MATTERS

        for problem in self._differences(after, expected, LOSS.kind) if replayed else ():
            yield problem + blame_the_model()
        yield from self._faults(step, ReducedGradients)
        if replayed:
            yield from (
                problem + blame_the_model() for problem in self._differences(after, expected, GRADIENT)
            )
            common = common_factor(gradients, {key: expected[key].values for key in gradients})
            if common and abs(common.ratio - 1) > (allowed := expected[FACTOR].tolerance):
                yield (
                    f"the gradients are {common.ratio:.4g} times as large as in one process (rounding "
                    f"explains {allowed:.1%}). Look for a loss or a gradient that is scaled differently."
                )
        else:  # on a GPU the rule goes by norms, which two masks may share
            lowest = {
                key: expected[key]._replace(values=gradients[key]) for key in gradients if key in expected
            }
            for problem in self._differences(after, lowest, GRADIENT, other="the first rank that holds it"):
                yield f"{problem}\nTensor-parallel ranks must draw the same mask for what they do not split."
        if self.workload.max_grad_norm is not None:
            told = [NORM.kind] if NORM in after.tensors else []
            yield from self._differences(after, one.expect_clipping(gradients), *told, CLIPPED)
            gradients = after.of(CLIPPED)
        yield from self._differences(after, one.expect_update(before.tensors, gradients), WEIGHT, STATE)
        if not ranks:  # else each has buffers of its own
            yield from self._differences(after, expected, BUFFER)
        yield from self._faults(step, EqualWeights, EqualState)

    def _faults(self, step: int, *rules: type[TeamRule]) -> Iterator[str]:
        if fault := self.run.fault(step, *rules, exact=device().type != "cuda"):
            yield f"{fault}\n{fault.advice}"

    def _differences(
        self, found: Update, expected: Mapping[Key, Expected], *kinds: str, other: str = "one process"
    ) -> Iterator[str]:
        pair = Pair(Update(other, {key: each.values for key, each in expected.items()}), found)
        for key in pair.keys(*kinds):
            if misfit := pair.missing(key) or pair.misshapen(key):
                yield misfit
            elif fact := pair.beyond(key, expected[key].tolerance):
                yield fact + name_factor(found.tensors[key], *expected[key], self._counts())

    def _counts(self) -> dict[str, int]:
        """Those that a missing or doubled division would leave behind."""
        plan, readers = self.plan, data_parallel_size(self.plan)
        return {
            "the world size": plan.world_size,
            "the number of data-parallel ranks": 1 if readers == plan.world_size else readers,
            "the replicate degree": plan.degree(REPLICATE) or 1,
            "the shard degree": plan.degree(SHARD) or 1,
            "the tensor degree": plan.degree(TENSOR) or 1,
            "the number of microbatches": self.workload.microbatches,
        }
