"""The two checks that users apply to their own model and code."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from harness.mesh.gradients import step_mixed_groups_singly
from harness.mesh.plan import MeshPlan
from harness.runtime.caller import current
from harness.training.checks import checkpoints, damage, drive, training
from harness.training.checks.loop import Clip
from harness.training.checks.own import OwnCode, Parallelize, Transfer
from harness.training.checks.subject import Workload


def _adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(step_mixed_groups_singly)
    return optimizer


def assert_trains_like_one_process(
    plan: MeshPlan,
    *,
    model: Callable[[], torch.nn.Module],
    batches: Iterable[Any],
    loss: Callable[[Any, Any], torch.Tensor],
    parallelize: Parallelize,
    optimizer: Callable[[Any], torch.optim.Optimizer] = _adamw,
    seed: int | None = None,
    microbatches: int = 1,
    max_grad_norm: float | None = None,
    clip: Clip | None = None,
    precision: torch.dtype | None = None,
    unsharded: Collection[str] = (),
    scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
    **run_options: Any,
) -> None:
    """Train on the plan's mesh, and raise AssertionError at the first difference from one process.

    It starts its own ranks, and compares placements, replicas, the loss, the gradients, their norm,
    the weights, the buffers and the optimizer's state.

    Args:
        model: Builds the whole, unsharded model, on a real device or on meta.
        batches: One whole batch for each step. Its tensors are split among the ranks along their first axis.
        loss: `loss(model, batch)` gives the mean over the batch's samples.
        parallelize: `parallelize(model, mesh)` shards the model. It returns None, the model to train,
            or `(model, optimizer)` if it makes the optimizer too.
        optimizer: `optimizer(model)` makes the optimizer. The default is AdamW with lr=0.01.
            One process always uses it, so one from `parallelize` must have the same settings.
        seed: Every rank's seed for `model()`. By default each rank has its own, as in a real job.
        microbatches: How many slices each rank accumulates gradients over.
        max_grad_norm: Clip the gradients to this norm.
        clip: Your own `clip(model, max_norm)` for the mesh. It returns the norm, or None.
        precision: The dtype that the mesh computes in, if coarser than the weights'. It sets the tolerance.
        unsharded: Glob patterns for parameters that may stay whole on every rank.
        scheduler: `scheduler(optimizer)` makes a scheduler, whose `step()` is called after each update.
        run_options: For `harness.run`, such as `timeout`.
    """
    __tracebackhide__ = True
    batches = _listed(batches)
    workload = Workload(
        model, batches, loss, optimizer, seed, microbatches, max_grad_norm, precision, unsharded, scheduler
    )
    _refuse_misuse([plan], workload, clip, run_options, parallelize=parallelize)
    with _labelled(run_options):
        training.check_training(OwnCode(parallelize, clip), plan, workload, **run_options)


def assert_checkpoint_round_trips(
    plan: MeshPlan,
    *,
    model: Callable[[], torch.nn.Module],
    batches: Iterable[Any],
    loss: Callable[[Any, Any], torch.Tensor],
    parallelize: Parallelize,
    save: Transfer,
    load: Transfer,
    reshard_to: Iterable[MeshPlan] = (),
    damaged: bool = True,
    optimizer: Callable[[Any], torch.optim.Optimizer] = _adamw,
    seed: int | None = None,
    precision: torch.dtype | None = None,
    unsharded: Collection[str] = (),
    scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
    microbatches: int = 1,
    max_grad_norm: float | None = None,
    clip: Clip | None = None,
    **run_options: Any,
) -> None:
    """Save halfway through the batches, load in new ranks, and raise AssertionError unless all came back.

    Weights, buffers and optimizer state must return bit for bit, resumed training must equal
    uninterrupted training, and saving must not change the run.

    Args:
        save: `save(model, optimizer, folder)` runs on every rank. An async one returns its future.
        load: `load(model, optimizer, folder)` runs on every rank, after `parallelize`.
            Either is also given the scheduler, if it has a parameter named `scheduler`.
        reshard_to: More plans to load on, beside the one that saved.
        damaged: Also truncate a file, delete one, and kill ranks in mid-save. Each must give an error.

    The other arguments are those of `assert_trains_like_one_process`.
    """
    __tracebackhide__ = True
    plans = [plan, *([reshard_to] if isinstance(reshard_to, MeshPlan) else reshard_to)]
    batches = _listed(batches)
    workload = Workload(
        model, batches, loss, optimizer, seed, microbatches, max_grad_norm, precision, unsharded, scheduler
    )
    _refuse_misuse(plans, workload, clip, run_options, parallelize=parallelize, save=save, load=load)
    subject = OwnCode(parallelize, clip, save, load)
    with _labelled(run_options), checkpoints.saved_run(subject, plan, workload, **run_options) as saved:
        for target in dict.fromkeys(plans):
            checkpoints.check_resumes(saved, target)
        if damaged:
            damage.check_damaged_file(saved, "truncated")
            damage.check_damaged_file(saved, "missing")
            damage.check_killed_save(saved)


@contextmanager
def _labelled(options: dict[str, Any]) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except AssertionError as error:
        if current().options().but(**options).backend == "emulated" and "emulated" not in str(error):
            error.args = (f"{error}\nThis ran on emulated GPUs.",)
        raise


_MOST_STEPS = 100  # every tensor of every step is kept


def _listed(batches: Iterable[Any]) -> list[Any]:
    listed = [batch for batch, _ in zip(batches, range(_MOST_STEPS + 1), strict=False)]
    if not 1 <= len(listed) <= _MOST_STEPS:
        raise ValueError(
            f"batches must hold from 1 to {_MOST_STEPS} batches, one for each step. Three will do."
        )
    return listed


def _refuse_misuse(
    plans: list[Any], workload: Workload, clip: Clip | None, options: dict[str, Any], **functions: Any
) -> None:
    if isinstance(workload.model, torch.nn.Module):
        raise TypeError("model must be a function that builds the model, so that each rank can make its own.")
    functions |= {"model": workload.model, "loss": workload.loss, "optimizer": workload.optimizer}
    functions |= {} if workload.scheduler is None else {"scheduler": workload.scheduler}
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
    if "world_size" in options:
        raise TypeError("The plan sets the world size, so leave world_size out.")
    if options.get("audit") or options.get("record"):
        raise TypeError("audit and record are for a loop of your own, so pass them to harness.run.")
    if clip and workload.max_grad_norm is None:
        raise ValueError("clip is called only if there is a max_grad_norm. Pass one.")
    if isinstance(workload.unsharded, str):
        raise TypeError(f"unsharded must be a list of patterns, such as [{workload.unsharded!r}].")
    if not isinstance(workload.microbatches, int) or workload.microbatches < 1:
        raise ValueError(f"microbatches must be a whole number of at least 1, not {workload.microbatches!r}.")
    if workload.max_grad_norm is not None and not workload.max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be above 0, not {workload.max_grad_norm!r}.")
    if workload.precision is not None and not getattr(workload.precision, "is_floating_point", False):
        raise TypeError(f"precision must be a dtype such as torch.bfloat16, not {workload.precision!r}.")
    for plan in plans:
        if not isinstance(plan, MeshPlan):
            raise TypeError(f"A plan comes from harness.plan_mesh or harness.load_plan. {plan!r} is not one.")
        drive.refuse_misfit(plan, workload)
