"""A few steps on a mesh must match the same steps in one process."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from harness.checks.compare import differences, exactly, likely_factors, plain_factor, unequal_replicas
from harness.checks.one_process import LOSS, Expected, OneProcess
from harness.checks.pieces import Array, Key, Pieces, assemble
from harness.checks.record import Record, Recorder, Step
from harness.launch.api import run
from harness.plan import MeshPlan
from harness.subjects import Subject, Workload
from harness.subjects.loop import data_parallel_size
from harness.watch.warm import expect_warm_groups

_ONE = "one process"


def check_training(subject: Subject, plan: MeshPlan, workload: Workload, **options: Any) -> None:
    __tracebackhide__ = True
    refuse_misfit(plan, workload)
    records = launch(subject, plan, lambda: Recorder(subject, plan, workload).train(), **options)
    if problem := next(_start_problems(records, plan), None) or judge(
        subject, plan, workload, records, **options
    ):
        raise AssertionError(problem)


def check_warm_groups(subject: Subject, plan: MeshPlan, workload: Workload, **options: Any) -> None:
    """No group may be used for the first time in a training step."""
    __tracebackhide__ = True

    def first_step() -> None:
        recorder = Recorder(subject, plan, workload)
        with expect_warm_groups():
            recorder.train(until=1)

    launch(subject, plan, first_step, **options)


def launch(subject: Subject, plan: MeshPlan | None, body: Any, **options: Any) -> list[Any]:
    __tracebackhide__ = True
    preload = (*subject.preload, *(options.pop("preload", None) or ())) or None
    return run(body, world_size=plan.world_size if plan else 1, preload=preload, **options)


def refuse_misfit(plan: MeshPlan, workload: Workload) -> None:
    parts = data_parallel_size(plan) * workload.microbatches
    for index, batch in enumerate(workload.batches):
        rows = {len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim}
        if len(rows) != 1:
            raise ValueError(
                f"batches[{index}] must hold tensors that all have the same number of rows, "
                f"but it has {sorted(rows) or 'none'}."
            )
        if (count := rows.pop()) % parts or not count:
            raise ValueError(
                f"batches[{index}] has {count} rows, which is not a positive multiple of {parts} "
                f"({data_parallel_size(plan)} data-parallel ranks x {workload.microbatches} microbatches)."
            )


def judge(subject: Subject, plan: MeshPlan, workload: Workload, records: list[Record], **options: Any) -> Any:
    """The first difference from one process, which runs apart from whatever the subject has patched."""
    __tracebackhide__ = True
    options = {name: value for name, value in options.items() if name not in ("debug_rank", "trace")}
    return launch(subject, None, lambda: next(_step_problems(records, plan, workload), None), **options)[0]


def _start_problems(records: Sequence[Record], plan: MeshPlan) -> Iterator[str]:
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


def _step_problems(records: Sequence[Record], plan: MeshPlan, workload: Workload) -> Iterator[str]:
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
    steps: list[Step],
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
