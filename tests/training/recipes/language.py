"""Language models: accumulation, mixed precision, streams, adapters and sharding."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.training.recipes import mean_over_ranks, recipe, shared_out, update

TEXT = torch.randint(32, (4096,), generator=torch.Generator().manual_seed(5))
LINES = TEXT[: 48 * 9].view(48, 9)


class Gpt(nn.Module):
    def __init__(self, recomputes=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.places, self.norm = nn.Embedding(32, 8), nn.Embedding(8, 8), nn.LayerNorm(8)
        self.block = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.recomputes = recomputes

    def forward(self, lines):
        hidden = self.words(lines[:, :-1]) + self.places(torch.arange(8))
        added = checkpoint(self.block, hidden, use_reentrant=True) if self.recomputes else self.block(hidden)
        logits = F.linear(self.norm(hidden + added), self.words.weight)
        return F.cross_entropy(logits.float().flatten(0, 1), lines[:, 1:].flatten())


def random_lines():
    return torch.stack([TEXT[start : start + 9] for start in torch.randint(4000, (4,))])


@recipe(
    "plain",
    "autocast",
    "compressed_gradients",
    "recomputed",
    no_seed_offset="different-rows",
    sync_flag_off_by_one="reduced-gradients",
    vectors_in_no_group="trained-parameters",
    rate_set_on_the_master="equal-settings",
    rate_never_leaves_zero="changing-weights",
    clipped_by_own_loss="reduced-gradients",
)
def small_gpt(variant):
    model, rank = DDP(Gpt(variant == "recomputed")), dist.get_rank()
    if variant == "compressed_gradients":
        model.register_comm_hook(None, fp16_compress_hook)
    groups = [{"params": [each for each in model.parameters() if each.ndim == ndim]} for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(groups[:1] if variant == "vectors_in_no_group" else groups, 0.0)
    torch.manual_seed(1337 + (0 if variant == "no_seed_offset" else rank))
    for step in range(6):
        if variant != "rate_never_leaves_zero" and not (variant == "rate_set_on_the_master" and rank):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * min(1, step / 3)
        if step % 3 == 0 and rank == 0:
            with torch.no_grad():
                model.module(random_lines())
        for micro in range(2):
            model.require_backward_grad_sync = micro == (2 if variant == "sync_flag_off_by_one" else 1)
            with torch.autocast("cpu", enabled=variant == "autocast"):
                loss = model(random_lines()) / 2
            loss.backward()
        limit = 0.1 / loss.item() if variant == "clipped_by_own_loss" else 1.0
        nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)


@recipe(
    "copied_back",
    "weights_in_bf16",
    never_copied_back="changing-weights",
    only_the_masters_cleared="cleared-gradients",
    adam_in_float16="finite-weights",
    rate_too_small_for_bf16="changing-weights",
)
def master_weights(variant):
    model = DDP(Gpt().to(torch.float16 if variant == "adam_in_float16" else torch.bfloat16))
    has_masters = not variant.endswith("16")
    masters = [nn.Parameter(each.detach().float()) if has_masters else each for each in model.parameters()]
    if variant == "rate_too_small_for_bf16":
        for each in model.parameters():
            each.data.clamp_(0.01, 1)
    optimizer = torch.optim.Adam(masters, 1e-6 if "small" in variant else 0.01)
    for lines in shared_out(LINES):
        model(lines).backward()
        pairs = list(zip(masters, model.parameters(), strict=True)) if has_masters else []
        for master, own in pairs:
            master.grad = own.grad.float()
        optimizer.step()
        for master, own in pairs if variant != "never_copied_back" else ():
            own.data.copy_(master)
        (optimizer if variant == "only_the_masters_cleared" else model).zero_grad()


class Shards(IterableDataset):
    def __init__(self, by_rank, by_worker):
        self.files = list(TEXT[: 96 * 9].view(8, 12, 9))[dist.get_rank() if by_rank else 0 :: 2]
        self.by_worker = by_worker

    def __iter__(self):
        worker = get_worker_info()
        for file in self.files[worker.id :: worker.num_workers] if worker and self.by_worker else self.files:
            yield from file


@recipe(
    "split_twice",
    "no_workers",
    not_split_by_rank="different-rows",
    not_split_by_worker="worker-split",
)
def streaming(variant):
    optimizer = torch.optim.Adafactor((model := DDP(Gpt())).parameters())
    stream = Shards(variant != "not_split_by_rank", variant != "not_split_by_worker")
    for lines in DataLoader(stream, 4, num_workers=0 if variant == "no_workers" else 2):
        update(optimizer, model(lines))


class Adapted(nn.Module):
    def __init__(self, base, holder):
        super().__init__()
        self.base, self.pair = base, holder([nn.Linear(8, 2, bias=False), nn.Linear(2, 16, bias=False)])
        nn.init.zeros_(self.pair[1].weight)

    def forward(self, hidden):
        return self.base(hidden) + self.pair[1](self.pair[0](hidden))


@recipe(
    "frozen_base",
    "frozen_reference_model",
    adapters_in_a_plain_list="trained-parameters",
    both_factors_zero="changing-weights",
    adapters_added_after_ddp="equal-weights reduced-gradients",
)
def adapters(variant):
    reference = copy.deepcopy(net := Gpt().requires_grad_(False)).eval()
    net.norm.requires_grad_(variant != "both_factors_zero")
    model = DDP(net) if variant == "adapters_added_after_ddp" else None
    net.block[0] = Adapted(net.block[0], list if "plain_list" in variant else nn.ModuleList)
    if variant == "both_factors_zero":
        nn.init.zeros_(net.block[0].pair[0].weight)
    model = model or DDP(net)
    optimizer = torch.optim.Adam([each for each in net.parameters() if each.requires_grad], 0.01)
    for lines in shared_out(LINES):
        baseline = reference(lines) if variant == "frozen_reference_model" else 0
        update(optimizer, F.softplus(model(lines) - baseline))


@recipe(
    "all_skip_together",
    "everyone_resumes",
    one_rank_skips_a_spike="equal-steps equal-weights reduced-gradients",
    state_loaded_on_rank_0="equal-state",
    scheduler_loaded_on_rank_0="equal-settings",
    cleared_only_when_logging="cleared-gradients",
)
def trainer(variant):
    model, rank, loader = DDP(Gpt()), dist.get_rank(), shared_out(LINES)
    saved = None
    for epoch in range(2):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        if saved and not (variant == "state_loaded_on_rank_0" and rank):
            optimizer.load_state_dict(saved[0])
        if saved and not (variant == "scheduler_loaded_on_rank_0" and rank):
            schedule.load_state_dict(saved[1])
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + 6 * epoch)
        loader.sampler.set_epoch(epoch)
        for step, lines in enumerate(loader):
            model(lines).backward()
            spike = torch.tensor(float("skip" in variant and (step, rank) == (2, 1)))
            if not (spike if variant == "one_rank_skips_a_spike" else mean_over_ranks(spike)):
                optimizer.step()
                schedule.step()
            if variant != "cleared_only_when_logging" or step % 3 == 0:
                optimizer.zero_grad()
        saved = optimizer.state_dict(), schedule.state_dict()


@recipe(
    "plain",
    "accumulated",
    "built_on_meta",
    optimizer_made_first="live-parameters",
    root_not_sharded="reduced-gradients",
    sync_left_off="reduced-gradients",
    one_shard_skips="equal-steps",
    same_lines="different-rows",
)
def sharded(variant):
    with torch.device("meta") if variant == "built_on_meta" else contextlib.nullcontext():
        model = Gpt()
    early, mesh = torch.optim.AdamW(model.parameters()), init_device_mesh("cpu", (2,))
    for unit in [model.block] if variant == "root_not_sharded" else [model.block, model]:
        fully_shard(unit, mesh=mesh)
    if variant == "built_on_meta":
        for each in model.to_empty(device="cpu").parameters():
            each.detach().to_local().normal_()
    optimizer = early if "first" in variant else torch.optim.AdamW(model.parameters(), foreach=False)
    for step, lines in enumerate(LINES.chunk(6) if variant == "same_lines" else shared_out(LINES)):
        for micro, half in enumerate(lines.chunk(2)):
            if variant in ("accumulated", "sync_left_off"):
                model.set_requires_gradient_sync(micro == (variant == "accumulated"))
            model(half).backward()
        if variant != "one_shard_skips" or (step, dist.get_rank()) != (2, 0):
            optimizer.step()
        optimizer.zero_grad()


@recipe(
    "plain",
    ranks=4,
    lines_by_global_rank="same-rows",
    lines_by_tensor_rank="same-rows different-rows",
    seeded_by_global_rank="equal-weights",
)
def two_dimensions(variant):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = Gpt(seed=dist.get_rank() if variant.startswith("seeded") else 0)
    parallelize_module(model.block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    share = mesh["tp" if variant == "lines_by_tensor_rank" else "dp"].get_local_rank()
    for lines in LINES[dist.get_rank() if variant == "lines_by_global_rank" else share :: 4].chunk(4):
        update(optimizer, model(lines))
