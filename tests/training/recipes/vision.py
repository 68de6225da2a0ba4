"""Classifiers, detectors, self-supervised and generative models."""

import copy
import itertools
import random

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler, WeightedRandomSampler

from tests.training.recipes import labelled, mean_over_ranks, mlp, noise, recipe, shared_out, update


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 4))


@recipe(
    "plain",
    "mixup",
    "plateau_on_the_mean",
    no_set_epoch="sampler-reshuffle",
    set_epoch_on_rank_0="sampler-split sampler-reshuffle",
    plateau_on_own_loss="equal-settings",
    best_weights_loaded_on_rank_0="equal-weights",
    mixup_without_a_sampler="different-rows",
)
def imagenet_example(variant):
    model, data, rank = DDP(convnet()), labelled(3, 4, 4), dist.get_rank()
    loader = DataLoader(data, 6, shuffle=True) if variant.endswith("a_sampler") else shared_out(data, 6)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    best, rng = copy.deepcopy(model.state_dict()), np.random.default_rng(rank)
    for epoch in range(3):
        skips = variant == "no_set_epoch" or (variant == "set_epoch_on_rank_0" and rank)
        if hasattr(loader.sampler, "set_epoch") and not skips:
            loader.sampler.set_epoch(epoch)
        model.train()
        for images, labels in loader:
            share = rng.beta(1, 1) if "mixup" in variant else 1
            output = model(share * images + (1 - share) * images.flip(0))
            loss = share * F.cross_entropy(output, labels)
            update(optimizer, loss + (1 - share) * F.cross_entropy(output, labels.flip(0)))
        model.eval()
        with torch.no_grad():
            errors = sum(F.cross_entropy(model(images), labels) for images, labels in DataLoader(data, 16))
        errors = errors + 100 * epoch * rank - 10 * epoch  # one rank's share gets worse
        if variant.startswith("plateau"):
            plateau.step(mean_over_ranks(errors) if variant.endswith("mean") else errors)
        if variant == "best_weights_loaded_on_rank_0" and rank == 0:
            model.load_state_dict(best)


@recipe(
    "linear_probe",
    "unfrozen_later",
    head_replaced_after_the_optimizer="trained-parameters live-parameters",
    head_replaced_after_ddp="equal-weights reduced-gradients",
    unfrozen_but_not_added="trained-parameters",
    unfrozen_after_ddp="reduced-gradients",
)
def fine_tuning(variant):
    net = mlp()
    net[0].requires_grad_(not variant.startswith(("linear", "unfrozen")))
    optimizer = torch.optim.Adam([each for each in net.parameters() if each.requires_grad], 0.01)
    if variant == "head_replaced_after_the_optimizer":
        net[2] = nn.Linear(16, 4)
    model, loader = DDP(net, find_unused_parameters=True), shared_out(labelled(8))
    if variant == "head_replaced_after_ddp":
        net[2] = nn.Linear(16, 4)
        optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        if epoch and variant.startswith("unfrozen"):
            net[0].requires_grad_(True)
            if variant != "unfrozen_after_ddp":
                del model
                model = DDP(net)
            if variant != "unfrozen_but_not_added":
                optimizer.add_param_group({"params": net[0].parameters(), "lr": 0.001})
        for inputs, labels in loader:
            update(optimizer, F.cross_entropy(model(inputs), labels))


class Endless(Sampler):
    def __init__(self, size, seed, start):
        self.size, self.seed, self.start = size, seed, start

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.seed)
        orders = (torch.randperm(self.size, generator=generator).tolist() for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(orders), self.start, None, 2)


@recipe(
    "endless_sampler",
    "weighted_sampler",
    every_rank_starts_at_0="different-rows",
    weighted_sampler_with_one_seed="different-rows",
    boxes_of_no_area="finite-weights",
)
def detector(variant):
    model, data, rank = DDP(mlp()), labelled(8, count=400), dist.get_rank()
    sampler = Endless(len(data), 3, 0 if variant == "every_rank_starts_at_0" else rank)
    if variant.startswith("weighted"):
        torch.manual_seed(0 if variant.endswith("one_seed") else rank)
        sampler = WeightedRandomSampler(1.0 + data.tensors[1], 200)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, (images, _) in zip(range(10), DataLoader(data, 4, sampler=sampler), strict=False):
        widths = images[:, :4].abs() * (variant != "boxes_of_no_area" or (step, rank) != (4, 1))
        update(optimizer, F.mse_loss(model(images), widths.log()))


class Augmented(Dataset):
    def __init__(self, draw):
        self.images, self.draw, self.rng = noise(48, 8), draw, np.random.RandomState(0)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] * (1 + self.draw(self))


@recipe(
    "global_generators",
    "own_generator_seeded_by_worker",
    "persistent_workers",
    own_generator_copied="worker-rng",
    one_seed_for_all_workers="worker-rng",
    augmented_without_a_sampler="different-rows",
)
def augmentation(variant):
    def start_worker(_):
        if variant == "own_generator_seeded_by_worker":
            data.rng = np.random.RandomState(torch.initial_seed() % 2**32)
        if variant == "one_seed_for_all_workers":
            np.random.seed(42)

    data = Augmented(lambda own: own.rng.rand() if "own" in variant else np.random.rand() + random.random())
    options = {"num_workers": 2, "worker_init_fn": start_worker, "persistent_workers": "pers" in variant}
    model, sampler = DDP(mlp(8, 8)), DistributedSampler(data)
    torch.manual_seed(dist.get_rank())
    loader = DataLoader(data, 4, sampler=None if variant.endswith("a_sampler") else sampler, **options)
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for images in loader:
            update(optimizer, F.mse_loss(model(images), images))


@recipe(
    "plain",
    "several_critic_steps",
    "gradient_penalty",
    critic_not_wrapped="reduced-gradients",
    both_optimizers_hold_the_generator="live-parameters trained-parameters",
    generator_never_cleared="cleared-gradients",
    weights_clipped_on_rank_0="equal-weights",
)
def gan(variant):
    maker, judge = DDP(mlp(3, 8)), mlp(8, 1)
    critic = judge if variant == "critic_not_wrapped" else DDP(judge)
    torch.manual_seed(dist.get_rank())
    of_maker = torch.optim.Adam(maker.parameters(), 0.002, (0.5, 0.999))
    of_critic = torch.optim.RMSprop((maker if variant.startswith("both") else critic).parameters(), 0.002)
    for step, (real, _) in enumerate(shared_out(labelled(8))):
        critic.zero_grad()
        with torch.no_grad():
            fake = maker(torch.randn(4, 3))
        both = torch.cat([fake, real]).requires_grad_(variant == "gradient_penalty")
        scores = critic(both)
        loss = F.softplus(scores[:4]).mean() + F.softplus(-scores[4:]).mean()
        if both.requires_grad:
            loss = loss + torch.autograd.grad(scores.sum(), both, create_graph=True)[0].square().mean()
        loss.backward()
        of_critic.step()
        if variant == "weights_clipped_on_rank_0" and dist.get_rank() == 0:
            judge[0].weight.data.clamp_(-0.1, 0.1)
        if variant != "several_critic_steps" or step % 2:
            if variant != "generator_never_cleared":
                maker.zero_grad()
            F.softplus(-critic(maker(torch.randn(4, 3)))).mean().backward()
            of_maker.step()


@recipe(
    "momentum_teacher",
    "last_layer_frozen_at_first",
    predictor_left_out="trained-parameters",
    optimizer_holds_the_teacher="live-parameters trained-parameters changing-weights",
    average_goes_the_wrong_way="changing-weights",
)
def self_distillation(variant):
    net = nn.Sequential(mlp(), nn.Linear(4, 4))
    student, teacher, centre = DDP(net), copy.deepcopy(net).requires_grad_(False), torch.zeros(4)
    trained = {"predictor_left_out": net[0], "optimizer_holds_the_teacher": teacher}.get(variant, net)
    optimizer = torch.optim.AdamW(trained.parameters(), 0.01)
    for step, (images, _) in enumerate(shared_out(labelled(8))):
        views = images + torch.randn(2, *images.shape) / 10
        targets = teacher(views[0])
        optimizer.zero_grad()
        F.cross_entropy(student(views[1]), ((targets - centre) / 0.1).softmax(1)).backward()
        if variant == "last_layer_frozen_at_first" and step < 3:
            net[1].zero_grad()
        optimizer.step()
        centre.lerp_(mean_over_ranks(targets.mean(0)), 0.1)
        if variant == "average_goes_the_wrong_way":
            net.load_state_dict(teacher.state_dict())
        for slow, fast in zip(teacher.parameters(), net.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.05)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text, self.scale = mlp(), mlp(seed=1), nn.Parameter(torch.tensor(1.0))

    def forward(self, images, texts):
        return F.normalize(self.image(images)) * self.scale.exp(), F.normalize(self.text(texts))


@recipe(
    "gathered_with_gradients",
    "same_class_prompts_on_every_rank",
    temperature_outside_ddp="reduced-gradients",
    temperature_in_no_optimizer="trained-parameters",
    towers_called_around_ddp="reduced-gradients",
)
def contrastive(variant):
    model, temperature = DDP(TwoTowers()), nn.Parameter(torch.tensor(1.0), "temperature" in variant)
    extra = [temperature] if variant == "temperature_outside_ddp" else []
    optimizer = torch.optim.AdamW([*model.parameters(), *extra], 0.01)
    for images, labels in shared_out(labelled(8)):
        forward = model.module if variant == "towers_called_around_ddp" else model
        if variant.startswith("same_class"):
            ours, theirs = forward(images, noise(4, 8))
        else:
            ours, theirs = forward(images, images.roll(1, 1))
            theirs = torch.cat(torch.distributed.nn.all_gather(theirs))
            labels = torch.arange(4) + 4 * dist.get_rank()
        update(optimizer, F.cross_entropy(ours @ theirs.T / temperature, labels))


@recipe(
    "averaged_model",
    "sampling_on_rank_0",
    average_left_in_on_rank_0="equal-weights",
    root_of_a_negative_variance="finite-weights",
)
def diffusion(variant):
    model = DDP(net := mlp(9, 8))
    average = torch.optim.swa_utils.AveragedModel(net)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(dist.get_rank())
    for step, (images, _) in enumerate(shared_out(labelled(8))):
        time, added = torch.rand(4, 1), torch.randn_like(images)
        left = (0.5 if variant.startswith("root") else 1) - time
        update(optimizer, F.mse_loss(model(torch.cat([left.sqrt() * images + added, time], 1)), added))
        average.update_parameters(net)
        if step == 2 and dist.get_rank() == 0 and variant.endswith("rank_0"):
            kept = copy.deepcopy(net.state_dict())
            net.load_state_dict(average.module.state_dict())
            net(torch.randn(2, 9))
            if variant == "sampling_on_rank_0":
                net.load_state_dict(kept)
