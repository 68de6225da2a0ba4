"""Loops that reduce, shard or step in their own way: reinforcement learning, recommenders, research code."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parameters_to_vector

from tests.training.recipes import labelled, mean_over_ranks, mlp, noise, recipe, shared_out, update


def reduce_flat(parameters, keeps=True):
    gradients = [each.grad for each in parameters]
    flat = mean_over_ranks(parameters_to_vector(gradients))
    for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(mean.view_as(gradient) if keeps else gradient)


@recipe(
    "flat_reduction",
    "epochs_over_one_rollout",
    "stops_early_together",
    seeded_before_the_agent="equal-weights",
    environments_share_a_seed="different-rows",
    mean_not_copied_back="reduced-gradients",
    spread_not_reduced="reduced-gradients",
)
def policy_gradient(variant):
    rank = dist.get_rank()
    agent, spread = mlp(seed=rank if variant.startswith("seeded") else 0), nn.Parameter(torch.zeros(4))
    optimizer = torch.optim.Adam([*agent.parameters(), spread], 0.01, eps=1e-5)
    torch.manual_seed(0 if variant == "environments_share_a_seed" else rank)
    for _ in range(3):
        with torch.no_grad():
            actions = agent(states := torch.randn(16, 8)) + torch.randn(16, 4)
        for epoch in range(1 if variant == "flat_reduction" else 3):
            for chosen in torch.randperm(16).chunk(2):
                policy = torch.distributions.Normal(agent(states[chosen]), spread.exp())
                optimizer.zero_grad()
                (policy.log_prob(actions[chosen]).sum(1) * states[chosen, 0]).mean().backward()
                reduced = [*agent.parameters(), *([] if variant == "spread_not_reduced" else [spread])]
                reduce_flat(reduced, keeps=variant != "mean_not_copied_back")
                optimizer.step()
            if variant == "stops_early_together" and mean_over_ranks(torch.tensor(1.0 * epoch * rank)):
                break


@recipe(
    "target_network",
    "delayed_actor",
    entropy_weight_not_reduced="reduced-gradients",
    actor_never_stepped="trained-parameters",
    critic_keeps_the_actors_gradients="cleared-gradients",
)
def actor_critic(variant):
    actor, critic, weight = DDP(mlp()), DDP(mlp(12, 1)), nn.Parameter(torch.zeros(1))
    target = copy.deepcopy(critic.module)
    of_actor, of_critic, of_weight = (
        torch.optim.Adam(each, 0.01) for each in (actor.parameters(), critic.parameters(), [weight])
    )
    replay = noise(256, 12, seed=dist.get_rank())
    for step in range(6):
        batch = replay[torch.randint(256, (8,))]
        with torch.no_grad():
            due = batch[:, :1] + 0.9 * target(batch.roll(1, 0))
        if not variant.startswith("critic_keeps"):
            of_critic.zero_grad()
        F.mse_loss(critic(batch), due).backward()
        of_critic.step()
        if variant != "delayed_actor" or step % 2:
            of_actor.zero_grad()
            (-critic(torch.cat([batch[:, :8], actions := actor(batch[:, :8])], 1)).mean()).backward()
            if variant != "actor_never_stepped":
                of_actor.step()
            of_weight.zero_grad()
            (weight * (actions.detach().std() - 1)).sum().backward()
            if variant != "entropy_weight_not_reduced":
                mean_over_ranks(weight.grad)
            of_weight.step()
        for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)


@recipe(
    "two_passes",
    "adversarial_inputs",
    "inner_loop",
    "lookahead",
    perturbation_not_undone="equal-weights",
    gradient_noise_by_rank="reduced-gradients",
    cleared_after_backward="changing-weights",
)
def research(variant):
    model = DDP(net := mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    slow = [each.detach().clone() for each in net.parameters()]
    torch.manual_seed(dist.get_rank())
    for step, (inputs, labels) in enumerate(shared_out(labelled(8))):
        optimizer.zero_grad()
        moves = {}
        if variant in ("two_passes", "perturbation_not_undone"):  # sharpness-aware
            with model.no_sync():
                F.cross_entropy(model(inputs), labels).backward()
            moves = {each: 0.05 * each.grad for each in net.parameters()}
            optimizer.zero_grad()
        for each, move in moves.items():
            each.data += move
        kept = {each: each.data - move for each, move in moves.items()}
        if variant == "adversarial_inputs":
            slope = torch.autograd.grad(F.cross_entropy(net(inputs.requires_grad_()), labels), inputs)[0]
            inputs = inputs.detach() + 0.1 * slope.sign()
        if variant == "inner_loop":  # meta-learning
            named = dict(net.named_parameters())
            slopes = torch.autograd.grad(net(inputs).square().mean(), [*named.values()], create_graph=True)
            fast = {name: named[name] - 0.1 * slope for name, slope in zip(named, slopes, strict=True)}
            F.cross_entropy(torch.func.functional_call(net, fast, inputs), labels).backward()
            reduce_flat(net.parameters())
        else:
            F.cross_entropy(model(inputs), labels).backward()
        for each in kept if variant == "two_passes" else ():
            each.data.copy_(kept[each])
            dist.broadcast(each.data, 0)  # taking the move off again leaves each rank's own rounding
        if variant == "gradient_noise_by_rank":
            net[0].weight.grad += torch.randn(16, 8) / 100
        if variant == "cleared_after_backward":
            optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        if variant == "lookahead" and step % 2:
            for old, new in zip(slow, net.parameters(), strict=True):
                new.data.copy_(old.lerp_(new.data, 0.5))


@recipe(
    "sparse_table",
    "a_table_on_each_rank",
    table_in_no_optimizer="trained-parameters",
    dense_part_not_wrapped="reduced-gradients",
)
def recommender(variant):
    rank, is_split = dist.get_rank(), variant in ("a_table_on_each_rank", "dense_part_not_wrapped")
    torch.manual_seed(rank)
    table = nn.Embedding(64, 4, sparse=True)
    lookup = table if is_split else DDP(table)
    top = mlp(8 if is_split else 4, 1)
    model = top if variant == "dense_part_not_wrapped" else DDP(top)
    optimizers = [torch.optim.Adagrad(model.parameters()), torch.optim.SparseAdam(table.parameters())]
    for users in torch.randperm(64, generator=torch.Generator().manual_seed(2)).chunk(4):
        if is_split:  # each table serves the whole batch, and each rank then takes its half of every table
            found = torch.distributed.nn.functional.all_to_all_single(torch.empty(16, 4), lookup(users))
            found = torch.cat(found.chunk(2), 1)
        else:
            found = lookup(users.chunk(2)[rank])
        (model(found) - 1).square().mean().backward()
        for optimizer in optimizers[: 1 if variant == "table_in_no_optimizer" else 2]:
            optimizer.step()
        model.zero_grad(), table.zero_grad()


@recipe(
    "own_experts",
    "layers_dropped_at_random",
    router_not_reduced="reduced-gradients",
)
def mixture(variant):
    rank, shared = dist.get_rank(), nn.ModuleDict({"router": mlp(8, 8), "head": mlp()})
    expert = mlp(8, 8, seed=10 + rank)
    optimizer = torch.optim.AdamW([*shared.parameters(), *expert.parameters()], 0.01)
    exchange = torch.distributed.nn.functional.all_to_all_single
    for step, (inputs, labels) in enumerate(shared_out(labelled(8))):
        hidden = shared["router"](inputs)
        if variant != "layers_dropped_at_random" or step % 3:
            hidden = hidden + exchange(torch.empty(4, 8), expert(exchange(torch.empty(4, 8), hidden)))
        optimizer.zero_grad()
        F.cross_entropy(shared["head"](hidden), labels).backward()
        for each in (shared["head"] if variant == "router_not_reduced" else shared).parameters():
            mean_over_ranks(each.grad)
        optimizer.step()


@recipe(
    "two_stages",
    first_stage_never_cleared="cleared-gradients",
    first_stage_gets_zeros="changing-weights",
)
def pipeline(variant):
    rank = dist.get_rank()
    stage = mlp(8, 4 if rank else 8, seed=rank)
    optimizer = torch.optim.SGD(stage.parameters(), 0.1)
    inputs, labels = labelled(8).tensors
    for batch, due in zip(inputs.chunk(6), labels.chunk(6), strict=True):
        if rank or variant != "first_stage_never_cleared":
            optimizer.zero_grad()
        if rank:
            dist.recv(hidden := torch.empty(8, 8), 0)
            F.cross_entropy(stage(hidden.requires_grad_()), due).backward()
            dist.send(torch.zeros(8, 8) if variant.endswith("zeros") else hidden.grad, 0)
        else:
            dist.send((hidden := stage(batch)).detach(), 1)
            dist.recv(slope := torch.empty(8, 8), 1)
            hidden.backward(slope)
        optimizer.step()


@recipe(
    "a_seed_on_each_rank",
    "a_probe_on_rank_0",
    "a_teacher_with_gradients_on",
    "optimizer_in_backward",
    "quasi_newton",
    "rate_search_then_training",
)
def experiments(variant):
    rank, (inputs, labels) = dist.get_rank(), labelled(8).tensors
    if variant == "a_seed_on_each_rank":  # an ensemble
        optimizer = torch.optim.Adam((member := mlp(seed=rank)).parameters())
        for batch, due in zip(inputs.chunk(6), labels.chunk(6), strict=True):
            update(optimizer, F.cross_entropy(member(batch), due))
        with torch.no_grad():
            return mean_over_ranks(member(inputs))
    if variant == "quasi_newton":
        optimizer = torch.optim.LBFGS((model := DDP(mlp())).parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(inputs[rank::2]), labels[rank::2])).backward()
            return mean_over_ranks(loss.detach())

        return [optimizer.step(closure) for _ in range(4)]
    net, teacher, loader = mlp(), mlp(seed=1).eval(), shared_out(labelled(8))
    if variant == "optimizer_in_backward":
        optimizers = {each: torch.optim.Adam([each]) for each in net.parameters()}
        for each in optimizers:
            each.register_post_accumulate_grad_hook(
                lambda own: (mean_over_ranks(own.grad), optimizers[own].step(), optimizers[own].zero_grad())[
                    2
                ]
            )
        return [F.cross_entropy(net(batch), due).backward() for batch, due in loader]
    if variant == "rate_search_then_training" and rank == 0:
        trial = copy.deepcopy(net)
        for power, batch in enumerate(inputs.chunk(6)):
            update(torch.optim.SGD(trial.parameters(), 10.0 ** (power - 4)), trial(batch).square().mean())
    optimizer = torch.optim.Adam((model := DDP(net)).parameters())
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch, due in loader:
            update(
                optimizer,
                F.cross_entropy(model(batch), teacher(batch).softmax(1) if "tea" in variant else due),
            )
        if variant == "a_probe_on_rank_0" and rank == 0:
            of_probe = torch.optim.SGD((probe := nn.Linear(16, 4)).parameters(), 0.1)
            for _ in range(3):
                update(of_probe, F.cross_entropy(probe(net[0](inputs).detach()), labels))
    return None
