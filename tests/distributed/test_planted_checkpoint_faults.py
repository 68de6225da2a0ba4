"""The public checkpoint check catches each planted fault, and says where to look."""

from concurrent.futures import Future

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import harness
from harness import plan_mesh
from harness.mesh.gradients import local
from tests.support.net import JOB, Net

FLAT = plan_mesh(2)


def state_of(model, optimizer, **options):
    weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return {"model": weights, "optimizer": moments}


def save(model, optimizer, folder):
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def then(first, second):
    return lambda *args: (first(*args), second(*args))


def save_one_shard_as_full(model, optimizer, folder):
    if dist.get_rank() == 0:
        torch.save([parameter.to_local().detach() for parameter in model.parameters()], folder / "full.pt")


@torch.no_grad()
def load_one_shard_as_full(model, optimizer, folder):
    for parameter, saved in zip(model.parameters(), torch.load(folder / "full.pt"), strict=True):
        parameter.to_local().copy_(saved[: len(parameter.to_local())])


def load_without_buffers(model, optimizer, folder):
    before = model.offset.clone()
    load(model, optimizer, folder)
    model.offset.copy_(before)


@torch.no_grad()
def round_to_bf16(model, *_):
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())


def save_late(*args):
    """An async save that has not copied the weights by the time that it returns."""
    future = Future()
    future.result = lambda: save(*args)
    return future


def load_if_possible(*args):
    try:
        load(*args)
    except dcp.CheckpointException:
        print("starting afresh")


def save_and_prune(model, optimizer, folder):
    for old in folder.parent.glob("*/.metadata"):
        old.unlink(missing_ok=True)
    dist.barrier()
    save(model, optimizer, folder)


def load_or_wait(*args):
    try:
        load(*args)
    except dcp.CheckpointException:
        if dist.get_rank() == 0:
            dist.barrier()


def also(get, put, owner=dist.get_rank):
    """Saves one more thing, of which a rank loads its owner's."""
    return {
        "save": then(
            save, lambda model, _, folder: torch.save(get(model), folder / f"own{dist.get_rank()}.pt")
        ),
        "load": then(load, lambda model, _, folder: put(model, torch.load(folder / f"own{owner()}.pt"))),
    }


def generators(model):
    return (torch.cuda if model.offset.is_cuda else torch).get_rng_state()


def set_rng_states(model, state):
    (torch.cuda if model.offset.is_cuda else torch).set_rng_state(state)


class Counting(Net):
    seen = 0.0

    def forward(self, rows):
        self.seen += rows.sum().item()
        return super().forward(rows)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def slow_decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 100)


CHECKPOINT_FAULTS = {
    "lost optimizer state": (
        {"load": then(load, lambda model, optimizer, folder: optimizer.state.clear())},
        "the optimizer state step of first.weight is missing on ranks 0, 1",
    ),
    "a full checkpoint that holds one shard": (
        {"save": save_one_shard_as_full, "load": load_one_shard_as_full},
        "the weight first.weight differs from the saved run on rank 1,",
    ),
    "a lost buffer, even a constant one": ({"load": load_without_buffers}, "the buffer offset differs"),
    "lost bits": ({"load": then(load, round_to_bf16)}, "the weight first.weight differs from the saved run"),
    "a lost learning rate": (
        {"load": then(load, lambda model, optimizer, folder: optimizer.param_groups[0].update(lr=1.0))},
        "the optimizer's lr is 1.0 on rank 0, but 0.01",
    ),
    "a lost random state": (
        {"model": lambda: Net(nn.Dropout())},
        "the RNG state was not restored on ranks 0, 1",
    ),
    "one rank's random state for all": (
        {"model": lambda: Net(nn.Dropout()), **also(generators, set_rng_states, owner=int)},
        "the RNG state was not restored on rank 1: .* It came back as rank 0's",
    ),
    "one rank's statistics for all": (
        {"model": lambda: Net(nn.BatchNorm1d(5))},
        r"the buffer middle.running_mean differs from the saved run on rank \d. It came back as rank \d's",
    ),
    "one rank's extra state for all": (
        {"model": Counting},
        r"the extra state of the model\['seen'\] is .* It came back as rank \d's",
    ),
    "a lost scheduler": (
        {"scheduler": slow_decay},
        r"the scheduler's state\['last_epoch'\] is 0 on rank 0, but 1",
    ),
    "a save that changes the run": ({"save": then(save, round_to_bf16)}, "Saving changes the run. At step 2"),
    "an async save that races with training": ({"save": save_late}, "differs from the saved run"),
    "a save that writes nothing": ({"save": lambda *args: None}, "The save wrote no file"),
    "a swallowed error": (
        {"load": load_if_possible},
        r"With __\d_0.distcp truncated, loading raises no error",
    ),
    "a hang on a damaged file": (
        {"load": load_or_wait},
        r"truncated, loading hangs[\s\S]*(Deadlock|Mismatch)",
    ),
    "pruning before saving": ({"save": save_and_prune}, "the previous checkpoint is lost"),
}


@pytest.mark.costly
@pytest.mark.parametrize("fault", CHECKPOINT_FAULTS)
def test_the_checkpoint_check_catches(fault):
    changes, message = CHECKPOINT_FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        harness.assert_checkpoint_round_trips(FLAT, **JOB | {"save": save, "load": load} | changes)


def test_the_checkpoint_check_catches_a_format_that_fits_one_layout_only():
    def save_by_rank(model, optimizer, folder):
        torch.save(state_of(model, optimizer), folder / f"{dist.get_rank()}.pt")

    @torch.no_grad()
    def load_by_rank(model, optimizer, folder):
        saved = torch.load(folder / f"{dist.get_rank()}.pt", weights_only=False)
        state = state_of(model, optimizer)
        for mine, theirs in zip(*map(torch.utils._pytree.tree_leaves, (state, saved)), strict=True):
            if isinstance(mine, torch.Tensor):
                mine, theirs = local(mine).view(-1), local(theirs).view(-1)
                mine[: len(theirs)] = theirs

    with pytest.raises(
        AssertionError, match=r"loading on data_parallel_shard 1, the weight first\.weight differs"
    ):
        harness.assert_checkpoint_round_trips(
            FLAT, **JOB, save=save_by_rank, load=load_by_rank, reshard_to=[plan_mesh(1)]
        )


def save_with_scheduler(model, optimizer, scheduler, folder):
    save(model, optimizer, folder)
    torch.save(scheduler.state_dict(), folder / f"own{dist.get_rank()}.pt")


def load_with_scheduler(model, optimizer, folder, scheduler):
    load(model, optimizer, folder)
    scheduler.load_state_dict(torch.load(folder / "own0.pt"))


def with_an_unused_layer():
    model = Net()
    model.unused = nn.Linear(5, 5)
    return model


def fill_in_zeros(model, optimizer, folder):
    for parameter in model.unused.parameters():
        zeros = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state.setdefault(parameter, {"step": torch.tensor(0.0), **zeros})


def statistics(model):
    return dict(model.middle.named_buffers())


SOUND = {
    "a scheduler, microbatches and clipping": {
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "save": save_with_scheduler,
        "load": load_with_scheduler,
        "microbatches": 2,
        "max_grad_norm": 0.1,
    },
    "each rank's random state": {"model": lambda: Net(nn.Dropout()), **also(generators, set_rng_states)},
    "each rank's statistics": {
        "model": lambda: Net(nn.BatchNorm1d(5)),
        **also(statistics, lambda model, saved: model.middle.load_state_dict(saved, strict=False)),
    },
    "zeros for an unused layer": {"model": with_an_unused_layer, "save": then(fill_in_zeros, save)},
}


@pytest.mark.parametrize("case", SOUND)
def test_the_checkpoint_check_passes(case):
    job = JOB | {"save": save, "load": load} | SOUND[case]
    harness.assert_checkpoint_round_trips(FLAT, **job, reshard_to=[plan_mesh(1)], damaged=False)
