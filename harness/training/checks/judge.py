"""How captured steps differ from one process, in words. It starts no ranks and drives no loop."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from harness.mesh.build import device
from harness.mesh.plan import TENSOR, MeshPlan
from harness.training.checks.captured import Captured, CapturedStep, State
from harness.training.checks.drive import data_index
from harness.training.checks.dropout import without_dropout
from harness.training.checks.loop import data_parallel_size
from harness.training.checks.one_process import FACTOR, LOSS, OneProcess
from harness.training.checks.subject import Workload
from harness.training.compare.expected import (
    Expected,
    differences,
    exactly,
    likely_factors,
    plain_factor,
    unequal_replicas,
)
from harness.training.compare.factors import common_factor
from harness.training.keys import BUFFER, GRADIENT, Key
from harness.training.pieces import Array, Pieces, assemble

_ONE = "one process"


def start_problems(records: Sequence[Captured], plan: MeshPlan, workload: Workload) -> Iterator[str]:
    start, built = [record.start.tensors for record in records], [record.built for record in records]
    for problem in unequal_replicas(start, plan, across_tp=True):
        if workload.seed is None:
            why = (
                "The ranks built different models, and nothing made them equal. Broadcast rank 0's, or "
                "build it from one seed on every rank (seed=0 does so here)."
            )
        else:
            why = (
                "Every rank had the same seed, so it depends on the rank in another way, such as an "
                "initialisation after sharding. Broadcast rank 0's."
            )
        yield f"Before the first step, {problem}\n{why}"
    agreed = {
        key: expected
        for key, expected in exactly(built).items()
        if all(pieces[key].same_bits(expected.values) for pieces in built if key in pieces)
        and all(
            pieces[key].dtype == built[0][key].dtype for pieces in start if key in pieces and key in built[0]
        )
    }
    for problem in differences(_only(start, agreed), agreed, "the model as it was built"):
        yield f"Before the first step, {problem}\nSharding must not change the values."


@dataclass(frozen=True)
class Judge:
    DRAWS: ClassVar[str] = "the model draws random numbers"

    records: Sequence[Captured]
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
        one, first = OneProcess(self.workload), self.records[0].start.steps_done
        one.resume(assemble([record.start.tensors for record in self.records]), first)
        for index, batch in enumerate(self.workload.batches[first:]):
            if short := [rank for rank, record in enumerate(self.records) if len(record.steps) <= index]:
                yield f"Step {first + index + 1} was never taken on rank {short[0]}."
            before = [record.states[index] for record in self.records]
            state = assemble([each.tensors for each in before])
            if (draws := one.draws(state, batch)) and self.only_if_steady:
                yield self.DRAWS
            steps = [record.steps[index] for record in self.records]
            for problem in self._one_step(one, state, before, batch, steps, draws):
                yield f"At step {first + index + 1} on {self.plan}, {problem}"

    def _can_replay(self) -> bool:
        """Which numbers a mask takes depends on its shape, and on a GPU on its dtype too."""
        coarse = device().type == "cuda" and self.workload.precision is not None
        return (self.plan.degree(TENSOR) or 1) == 1 and not coarse

    def _one_step(
        self,
        one: OneProcess,
        state: dict[Key, Array],
        before: list[State],
        batch: Any,
        steps: list[CapturedStep],
        draws: bool,
    ) -> Iterator[str]:
        plan, workload = self.plan, self.workload
        factors = likely_factors(plan, workload.microbatches)
        slices = {data_index(plan, rank): each for rank, each in reversed(list(enumerate(before)))}
        ranks = [slices[index] for index in sorted(slices)] if draws or self.by_rank else None
        expected = one.expect_backward(state, batch, ranks)
        gradients, after = [step.gradients for step in steps], [step.after.tensors for step in steps]
        due = {key: value for key, value in expected.items() if key.kind == GRADIENT}

        def blame_the_model() -> str:
            """Tell a fault of the sharding from a model that depends on how its batch is split."""
            if draws and self.dropout:
                return (
                    "\nOne process drew the same random numbers as the ranks. Look for activation "
                    "checkpointing that does not keep the RNG state."
                )
            if draws:
                return ""
            split = one.backward(state, batch, data_parallel_size(plan) * workload.microbatches)
            alike = {key: Expected(split[key], value.tolerance) for key, value in due.items() if key in split}
            if any(differences(gradients, alike, _ONE)):
                return ""
            return (
                "\nOne process gets the same gradients if it splits the batch as the ranks do, so the "
                "sharding is sound. Look for a loss that is not a mean over equal numbers of samples, or a "
                "layer that mixes samples."
            )

        if replayed := not draws or self._can_replay():
            mean_loss = float(np.mean([step.loss for step in steps]))
            for problem in _number_differs("the mean loss", [mean_loss], expected[LOSS], factors):
                yield problem + blame_the_model()
        elif not self.dropout:
            raise ValueError(
                "The model draws random numbers even without dropout, and one process cannot draw the same "
                "ones under TP, or in a coarser precision on a GPU. Pass them in with the batch."
            )
        for problem in unequal_replicas(gradients, plan):
            yield f"{problem}\nIt is not reduced over those ranks."
        if replayed:
            for problem in differences(gradients, due, _ONE, factors):
                yield problem + blame_the_model()
            common = common_factor(assemble(gradients), {key: each.values for key, each in due.items()})
            if common and abs(common.ratio - 1) > (allowed := expected[FACTOR].tolerance):
                yield (
                    f"the gradients are {common.ratio:.4g} times as large as in one process (rounding "
                    f"explains {allowed:.1%}). Look for a loss or a gradient that is scaled differently."
                )
        else:
            lowest = assemble(gradients)
            due = {key: Expected(lowest[key], due[key].tolerance) for key in due.keys() & lowest.keys()}
            for problem in differences(_only(gradients, due), due, "the first rank that holds it"):
                yield f"{problem}\nTensor-parallel ranks must draw the same mask for what they do not split."

        if workload.max_grad_norm is not None:
            norm, clipped = one.expect_clipping(assemble(gradients))
            yield from _number_differs("the gradient norm", [step.norm for step in steps], norm, factors)
            gradients = [step.clipped for step in steps]
            yield from differences(gradients, clipped, _ONE, factors)

        updated = one.expect_update(state, assemble(gradients))
        if ranks:  # each has buffers of its own
            after = _only(after, {key for pieces in after for key in pieces if key.kind != BUFFER})
        else:
            updated |= {key: value for key, value in expected.items() if key.kind == BUFFER}
        yield from differences(after, updated, _ONE, factors)
        yield from unequal_replicas(after, plan)


def _number_differs(
    name: str, by_rank: Sequence[float | None], expected: Expected, factors: dict[str, float]
) -> Iterator[str]:
    for rank, found in enumerate(by_rank):
        if found is not None and not abs(found - expected.values) <= expected.tolerance:
            where = f" on rank {rank}" if len(by_rank) > 1 else ""
            yield (
                f"{name} is {found:.7g}{where}, but {expected.values:.7g} in one process "
                f"(rounding explains {expected.tolerance:.2g})."
            ) + plain_factor(np.array(found), expected, factors)


def _only(by_rank: Sequence[Pieces], keys: Any) -> list[Pieces]:
    return [{key: piece for key, piece in pieces.items() if key in keys} for pieces in by_rank]
