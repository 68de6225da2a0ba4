"""What is wrong with captured steps, in words. It starts no ranks and drives no loop."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from harness.checks.capture import Captured, CapturedStep, State
from harness.checks.compare import differences, exactly, likely_factors, plain_factor, unequal_replicas
from harness.checks.one_process import LOSS, Expected, OneProcess
from harness.checks.pieces import Array, Key, Pieces, assemble
from harness.plan import MeshPlan
from harness.subjects import Workload
from harness.subjects.loop import data_parallel_size
from harness.wording import name_ranks

_ONE = "one process"


def state_problems(
    found: Sequence[State], expected: Sequence[State], other: str = "the saved run"
) -> Iterator[str]:
    tensors = [state.tensors for state in found]
    yield from differences(tensors, exactly([state.tensors for state in expected]), other)
    for key, piece in expected[0].tensors.items():
        if tensors[0][key].dtype != piece.dtype:
            yield f"{key} is {tensors[0][key].dtype}, but {piece.dtype} in {other}."
    if ranks := [rank for rank, state in enumerate(found) if state.steps_done != expected[0].steps_done]:
        yield (
            f"the step count is {found[ranks[0]].steps_done} on {name_ranks(ranks)}, "
            f"but {expected[0].steps_done} in {other}."
        )
    for rank, state in enumerate(found):
        for group, due in zip(state.settings, expected[0].settings, strict=True):
            for name in (name for name in due if group.get(name) != due[name]):
                has = f"{group.get(name)} on rank {rank}"
                yield f"the optimizer's {name} is {has}, but {due[name]} in {other}."


def start_problems(records: Sequence[Captured], plan: MeshPlan) -> Iterator[str]:
    start = [record.start.tensors for record in records]
    for problem in unequal_replicas(start, plan, across_tp=True):
        yield (
            f"Before the first step, {problem}\nThe ranks built different models, and nothing made them "
            "equal. Broadcast rank 0's, or build it from one seed on every rank (seed=0 does so here)."
        )
    built = [record.built for record in records]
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


def step_problems(records: Sequence[Captured], plan: MeshPlan, workload: Workload) -> Iterator[str]:
    one = OneProcess(workload)
    state = assemble([record.start.tensors for record in records])
    one.resume(state)
    first = records[0].start.steps_done
    for index, batch in enumerate(workload.batches[first:]):
        if short := [rank for rank, record in enumerate(records) if len(record.steps) <= index]:
            yield f"Step {first + index + 1} was never taken on rank {short[0]}."
        steps = [record.steps[index] for record in records]
        for problem in _one_step(one, state, batch, steps, plan, workload):
            yield f"At step {first + index + 1} on {plan}, {problem}"
        state = assemble([step.after.tensors for step in steps])


def _one_step(
    one: OneProcess,
    state: dict[Key, Array],
    batch: Any,
    steps: list[CapturedStep],
    plan: MeshPlan,
    workload: Workload,
) -> Iterator[str]:
    factors = likely_factors(plan, workload.microbatches)
    expected = one.expect_backward(state, batch)
    gradients, after = [step.gradients for step in steps], [step.after.tensors for step in steps]
    due = {key: value for key, value in expected.items() if key.kind == "gradient"}

    def blame_the_model() -> str:
        """Tell a fault of the sharding from a model that depends on how its batch is split."""
        split = one.backward(state, batch, data_parallel_size(plan) * workload.microbatches)
        alike = {key: Expected(split[key], value.tolerance) for key, value in due.items() if key in split}
        if any(differences(gradients, alike, _ONE)):
            return ""
        return (
            "\nOne process gets the same gradients if it splits the batch as the ranks do, so the sharding "
            "is sound. Look for a loss that is not a mean over equal rows, or a layer that mixes rows."
        )

    mean_loss = float(np.mean([step.loss for step in steps]))
    for problem in _number_differs("the mean loss", [mean_loss], expected[LOSS], factors):
        yield problem + blame_the_model()
    for problem in unequal_replicas(gradients, plan):
        yield f"{problem}\nIt is not reduced over those ranks."
    for problem in differences(gradients, due, _ONE, factors):
        yield problem + blame_the_model()

    if workload.max_grad_norm is not None:
        norm, clipped = one.expect_clipping(assemble(gradients))
        yield from _number_differs("the gradient norm", [step.norm for step in steps], norm, factors)
        gradients = [step.clipped for step in steps]
        yield from differences(gradients, clipped, _ONE, factors)

    updated = one.expect_update(state, assemble(gradients))
    buffers = {key: value for key, value in expected.items() if key.kind == "buffer"}
    yield from differences(after, updated | buffers, _ONE, factors)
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
