"""The audit finds each planted fault in a loop that it does not own, and names its rule."""

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.utils.data import DataLoader, Dataset, IterableDataset

import harness
from harness.training.rules import RULES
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


def never_synced():
    model = ddp()
    train(model, holding=model.no_sync)


def around_the_wrapper():
    train(ddp().module)


def one_gradient_left_out():
    model = network()
    train(model, before_step=lambda _: average_by_hand([*model.parameters()][:-1]))


def fsdp2_never_synced():
    model = fully_shard(network(), mesh=cold_mesh(shard=2))
    model.set_requires_gradient_sync(False)
    train(model)


def fsdp1_never_synced():
    model = FullyShardedDataParallel(network(), sharding_strategy=ShardingStrategy.NO_SHARD)
    train(model, holding=model.no_sync)


def a_layer_outside_fsdp():
    model = network()
    fully_shard(model[0], mesh=cold_mesh(shard=2))
    train(model, adam(model, foreach=False))


def replicas_from_their_own_seeds():
    train(fully_shard(network(seed=dist.get_rank()), mesh=cold_mesh(replicate=2, shard=1)))


def weights_changed_on_one_rank():
    model = ddp()
    train(model, before_step=lambda step: step == 3 and model.module[0].bias.data.add_(dist.get_rank()))


def state_reset_on_one_rank():
    optimizer = adam(model := ddp())
    train(
        model, optimizer, before_step=lambda step: step == 3 and dist.get_rank() and optimizer.state.clear()
    )


def scheduled_on_one_rank():
    optimizer = adam(model := ddp())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, before_step=lambda step: step > 1 and dist.get_rank() == 0 and schedule.step())


def last_step_skipped_on_one_rank():
    optimizer = adam(model := ddp())
    for step, rows in enumerate(loader(), 1):
        backward(model, rows)
        if step < 8 or dist.get_rank():
            optimizer.step()
        optimizer.zero_grad()


def optimizer_made_before_sharding():
    optimizer = adam(model := network())
    train(fully_shard(model, mesh=cold_mesh(shard=2)), optimizer)


def a_layer_left_out_of_the_optimizer():
    model = ddp()
    train(model, adam(model.module[0]))


def no_sampler():
    train(ddp(), batches=DataLoader(ROWS, batch_size=4))


def each_rank_shuffles_everything():
    model, generator = ddp(), torch.Generator().manual_seed(dist.get_rank())
    train(model, batches=DataLoader(ROWS, batch_size=4, shuffle=True, generator=generator))


def a_seed_for_each_sampler():
    train(ddp(), batches=loader(seed=dist.get_rank()))


def no_set_epoch():
    optimizer, batches = adam(model := ddp()), loader()
    for _ in range(2):
        train(model, optimizer, batches)


def tensor_parallel_ranks_split_the_rows():
    train(tensor_parallel(cold_mesh(tensor=2)))


def never_cleared():
    optimizer = adam(model := ddp())
    for rows in loader():
        backward(model, rows)
        optimizer.step()


def cleared_before_the_step():
    optimizer = adam(model := ddp())
    train(model, optimizer, before_step=lambda _: optimizer.zero_grad())


def a_detached_loss():
    optimizer = adam(model := ddp())
    for rows in loader():
        model(rows.to(harness.device())).sum().detach().requires_grad_().backward()
        optimizer.step()


def a_sample_that_is_nan():
    train(ddp(), batches=[rows * (torch.nan if step == 3 else 1) for step, rows in enumerate(loader(), 1)])


def a_stream_that_workers_do_not_split():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(ROWS[dist.get_rank() :: 2])

    train(ddp(), batches=DataLoader(Stream(), batch_size=4, num_workers=2))


def a_generator_that_workers_inherit():
    class Noisy(Dataset):
        def __init__(self):
            self.rows, self.rng = ROWS[dist.get_rank() :: 2], torch.Generator()

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index] + torch.randn(4, generator=self.rng)

    train(ddp(), batches=DataLoader(Noisy(), batch_size=4, num_workers=2))


FAULTS = {
    never_cleared: ("cleared-gradients", "at step 2, backward added to the gradient of 0.weight"),
    cleared_before_the_step: ("changing-weights", "zero_grad() between backward() and step()"),
    a_detached_loss: ("changing-weights", "a loss that is detached"),
    a_sample_that_is_nan: ("finite-weights", "at step 3, the weight 0.weight is not finite"),
    a_stream_that_workers_do_not_split: ("worker-split", "get_worker_info"),
    a_generator_that_workers_inherit: ("worker-rng", "the same random numbers from dataset.rng"),
    never_synced: ("reduced-gradients", "at step 1, replicas of the gradient of 0.weight differ"),
    around_the_wrapper: ("reduced-gradients", "goes around the DDP wrapper"),
    one_gradient_left_out: ("reduced-gradients", "the gradient of 2.bias"),
    fsdp2_never_synced: ("reduced-gradients", "FSDP has not reduced all of the gradient of 0.weight"),
    fsdp1_never_synced: ("reduced-gradients", "replicas of the gradient of 0.weight differ"),
    a_layer_outside_fsdp: ("reduced-gradients", "No DDP or FSDP unit holds this parameter"),
    replicas_from_their_own_seeds: ("equal-weights", "built or loaded different weights"),
    weights_changed_on_one_rank: ("equal-weights", "at step 3, replicas of the weight 0.bias differ"),
    state_reset_on_one_rank: ("equal-state", "at step 3, replicas of the optimizer state"),
    scheduled_on_one_rank: ("equal-settings", "at step 2, the learning rate differs"),
    last_step_skipped_on_one_rank: ("equal-steps", "rank 0: 7\n  rank 1: 8"),
    optimizer_made_before_sharding: ("live-parameters", "stale parameters"),
    a_layer_left_out_of_the_optimizer: ("trained-parameters", "2.weight gets a gradient"),
    no_sampler: ("different-rows", "at step 1, data-parallel ranks read the same samples"),
    each_rank_shuffles_everything: ("different-rows", "within one epoch"),
    a_seed_for_each_sampler: ("sampler-split", "seed=1"),
    no_set_epoch: ("sampler-reshuffle", "at step 9, a new epoch has the same order"),
    tensor_parallel_ranks_split_the_rows: ("same-rows", "rank 0 against rank 1"),
}


@pytest.mark.parametrize("program", FAULTS, ids=lambda program: program.__name__)
def test_the_audit_finds(program):
    rule, words = FAULTS[program]
    options = {"backend": "emulated"} if "fsdp1" in program.__name__ else {}
    with pytest.raises(harness.TrainingFault) as fault:
        harness.run(program, world_size=2, audit=True, **options)
    assert f'audit_skip="{rule}"' in str(fault.value)
    assert words in str(fault.value)
    assert f" in {program.__name__} " in str(fault.value)


def test_every_rule_has_a_planted_fault():
    """That of steady-memory needs emulated GPUs, and is in their tests."""
    assert {rule for rule, _ in FAULTS.values()} == RULES.keys() - {"steady-memory"}


def test_the_report():
    with pytest.raises(harness.TrainingFault) as fault:
        harness.run(scheduled_on_one_rank, world_size=2, audit=True, backend="gloo")
    assert_expected_inline(
        "\n".join(line for line in str(fault.value).splitlines() if ".py:" not in line),
        """\
TrainingFault on ranks 0, 1: at step 2, the learning rate differs between ranks.

  rank 0: 0.001
  rank 1: 0.01


A scheduler was stepped or loaded on only some ranks, or follows a value that differs by rank.
If this is meant, pass audit_skip="equal-settings" or --audit-skip.""",
    )


def test_a_rule_can_be_switched_off_and_the_summary_says_so(capfd):
    harness.run(no_set_epoch, world_size=2, audit=True, audit_skip="sampler-reshuffle")
    said = capfd.readouterr().err
    assert "no fault in 16 steps of 4 parameters on ranks 0, 1" in said
    assert "switched off: sampler-reshuffle" in said


def test_an_audit_that_saw_no_step_is_no_pass():
    with pytest.raises(harness.TrainingFault, match="saw no optimizer step"):
        harness.run(lambda: backward(ddp(), ROWS), world_size=2, audit=True)


def test_a_bug_in_the_audit_is_no_pass():
    def program():
        from harness.training.rank import tensors

        tensors.weights = None
        train(ddp())

    with pytest.raises(harness.RunError, match="Observer"):
        harness.run(program, world_size=2, audit=True)
