"""The audit is silent on correct loops, and changes nothing in them."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import harness
from harness.intercept import chain, tap
from tests.support.loops import (
    ROWS,
    adam,
    average_by_hand,
    backward,
    ddp,
    loader,
    network,
    tensor_parallel,
    train,
)
from tests.support.programs import cold_mesh


def batch_norm_and_dropout_over_epochs():
    optimizer, batches = adam(model := ddp(nn.BatchNorm1d(6), nn.Dropout())), loader()
    torch.manual_seed(dist.get_rank())
    for epoch in range(3):
        batches.sampler.set_epoch(epoch)
        train(model, optimizer, batches)
        with torch.no_grad():  # every rank evaluates the same rows, in the same order each time
            for rows in DataLoader(ROWS, batch_size=32):
                model(rows.to(harness.device()))


def accumulation():
    optimizer = adam(model := ddp())
    for index, rows in enumerate(loader(shuffle=False)):
        with contextlib.nullcontext() if index % 2 else model.no_sync():
            backward(model, rows)
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


def frozen_and_unused_layers():
    model = network()
    model[0].requires_grad_(False)
    model[1].unused = nn.Linear(1, 1, device=harness.device())
    train(DistributedDataParallel(model, find_unused_parameters=True))


def steps_that_a_scaler_skips():
    optimizer, scaler = adam(model := ddp()), torch.GradScaler(harness.device().type)
    for index, rows in enumerate(loader()):
        overflow = torch.inf if (index, dist.get_rank()) == (2, 1) else 1
        scaler.scale(model(rows.to(harness.device())).sum() * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def notes_in_the_optimizers_group():
    optimizer = adam(model := ddp())
    train(
        model,
        optimizer,
        before_step=lambda step: optimizer.param_groups[0].update(seen=step + dist.get_rank()),
    )


def groups_in_each_ranks_own_order():
    layers = (model := ddp()).module
    groups = [{"params": layers[0].parameters(), "lr": 0.01}, {"params": layers[2].parameters(), "lr": 0.02}]
    train(model, torch.optim.Adam(groups[::-1] if dist.get_rank() else groups))


def an_optimizer_for_each_layer():
    model = ddp()
    second = torch.optim.SGD(model.module[2].parameters(), lr=0.1)
    train(model, adam(model.module[0]), before_step=lambda _: (second.step(), second.zero_grad()))


def a_generator_and_a_critic():
    maker, critic = ddp(), DistributedDataParallel(nn.Linear(2, 1, device=harness.device()))
    optimizers = adam(maker), adam(critic)
    for rows in loader():
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.zero_grad()
            (sign * critic(maker(rows.to(harness.device())))).mean().backward()
            optimizer.step()


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = ddp()
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01))


def reduced_by_hand_with_an_average_of_the_weights():
    average = copy.deepcopy(model := network())

    def before_step(_):
        average_by_hand(model.parameters())
        for kept, live in zip(average.parameters(), model.parameters(), strict=True):
            kept.data.lerp_(live.data, 0.1)

    train(model, before_step=before_step)


def a_pipeline():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    layer = nn.Linear(4, 4, device=harness.device())
    stage = PipelineStage(layer, rank, 2, harness.device())
    schedule, optimizer = ScheduleGPipe(stage, 2, nn.functional.mse_loss), adam(layer)
    for rows in ROWS.to(harness.device()).chunk(4):
        schedule.step(target=rows) if rank else schedule.step(rows)
        optimizer.step()
        optimizer.zero_grad()


def tensor_parallel_with_fsdp():
    mesh = cold_mesh(shard=2, tensor=2)
    model = fully_shard(tensor_parallel(mesh["tensor"]), mesh=mesh["shard"])
    train(model, adam(model, foreach=False), loader(num_replicas=2, rank=mesh["shard"].get_local_rank()))


def hsdp_in_bf16_with_recomputation():
    model, mesh = network(), cold_mesh(replicate=2, shard=2)
    model[1].forward = lambda rows: checkpoint(torch.tanh, rows, use_reentrant=False)
    for unit in model[0], model:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    train(model)


def fsdp1_flattened():
    train(FullyShardedDataParallel(network()))


def uneven_inputs_under_join():
    with (model := ddp()).join():
        train(model, batches=[*loader()][: 3 + dist.get_rank()])


def uneven_inputs_under_join_with_zero():
    from torch.distributed.algorithms.join import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer((model := ddp()).parameters(), torch.optim.Adam)
    with Join([model, optimizer]):
        train(model, optimizer, [*loader()][: 3 + dist.get_rank()])


def optimizers_in_backward_with_a_bias_before_a_norm():
    def step(parameter):
        average_by_hand([parameter])
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    model = network(nn.BatchNorm1d(6))
    optimizers = {parameter: torch.optim.SGD([parameter], 0.01) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for rows in loader():
        backward(model, rows)


def a_critic_whose_loss_has_no_weight_yet():
    maker, critic = ddp(), DistributedDataParallel(nn.Linear(2, 1, device=harness.device()))
    of_critic = torch.optim.Adam(critic.parameters())

    def before_step(step):
        of_critic.zero_grad()
        (0 * critic(ROWS[dist.get_rank() + 2 * step, None, :2].to(harness.device()))).sum().backward()
        of_critic.step()

    train(maker, before_step=before_step)


def an_optimizer_for_each_ranks_own_perturbation():
    optimizer = adam(model := ddp())
    for rows in loader():
        attack = torch.optim.Adam([change := nn.Parameter(torch.zeros_like(rows))])
        backward(model, rows + change)
        attack.step()
        optimizer.zero_grad()
        train(model, optimizer, [rows + change.detach()])


def compiled():
    train(torch.compile(ddp(), backend="eager"))


def a_closure():
    optimizer = torch.optim.SGD((model := ddp()).parameters(), lr=0.1)
    for rows in loader():
        optimizer.step(lambda rows=rows: (optimizer.zero_grad(), backward(model, rows)))


def a_model_for_each_rank():
    train(network(seed=dist.get_rank()), batches=ROWS.chunk(4))


HEALTHY = [
    batch_norm_and_dropout_over_epochs,
    accumulation,
    frozen_and_unused_layers,
    steps_that_a_scaler_skips,
    notes_in_the_optimizers_group,
    groups_in_each_ranks_own_order,
    an_optimizer_for_each_layer,
    a_generator_and_a_critic,
    zero,
    reduced_by_hand_with_an_average_of_the_weights,
    a_pipeline,
    tensor_parallel_with_fsdp,
    hsdp_in_bf16_with_recomputation,
    fsdp1_flattened,
    uneven_inputs_under_join,
    uneven_inputs_under_join_with_zero,
    optimizers_in_backward_with_a_bias_before_a_norm,
    a_critic_whose_loss_has_no_weight_yet,
    an_optimizer_for_each_ranks_own_perturbation,
    compiled,
    a_closure,
    a_model_for_each_rank,
]
NEEDS = {
    tensor_parallel_with_fsdp: {"world_size": 4},
    hsdp_in_bf16_with_recomputation: {"world_size": 4},
    fsdp1_flattened: {"backend": "emulated"},
}


@pytest.mark.parametrize("program", HEALTHY, ids=lambda program: program.__name__)
def test_the_audit_is_silent_on(program, capfd):
    harness.run(program, **{"world_size": 2, "audit": True} | NEEDS.get(program, {}))
    assert "no fault in" in capfd.readouterr().err


def test_it_adds_no_collective_and_changes_no_result(tmp_path):
    def program():
        calls = []

        class Counter(chain.Interceptor):
            def call(self, use, arguments):
                calls.append(use.signature.op)

        tap.add(Counter())
        train(model := ddp(nn.Dropout()))
        return calls, [parameter.tolist() for parameter in model.parameters()], torch.rand(1).item()

    assert harness.run(program, world_size=2, audit=True, record=tmp_path) == harness.run(
        program, world_size=2
    )
