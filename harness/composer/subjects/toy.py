"""A small transformer with tied weights, buffers, and sizes that do not divide evenly."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn import functional

from harness.mesh.plan import SHARD, TENSOR, MeshPlan
from harness.training.checks.subject import Workload

_VOCABULARY, _WIDTH, _LENGTH, _HEAD_WIDTH = 13, 10, 5, 2


class Block(nn.Module):
    def __init__(self, inner: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.qkv = nn.Linear(_WIDTH, 3 * _HEAD_WIDTH * inner, bias=False)
        self.out = nn.Linear(_HEAD_WIDTH * inner, _WIDTH, bias=False)
        self.gate = nn.Linear(_WIDTH, 1, bias=False)  # one row, so every shard but the first is empty

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm(hidden)).unflatten(-1, (-1, 3, _HEAD_WIDTH))  # TP leaves fewer heads
        query, key, value = heads.permute(3, 0, 2, 1, 4)
        attention = (query @ key.mT).masked_fill(mask, -math.inf).softmax(-1)
        mixed: torch.Tensor = self.out((attention @ value).transpose(1, 2).flatten(2))
        return hidden + mixed * torch.sigmoid(self.gate(hidden))


class Transformer(nn.Module):
    positions: torch.Tensor
    mask: torch.Tensor

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(_VOCABULARY, _WIDTH)
        self.blocks = nn.ModuleList([Block(heads), Block(heads)])
        self.head = nn.Linear(_WIDTH, _VOCABULARY)
        self.embed.weight = self.head.weight
        self.register_buffer("positions", torch.randn(_LENGTH, _WIDTH) / 4)
        self.register_buffer("mask", torch.ones(_LENGTH, _LENGTH, dtype=torch.bool).triu(1), persistent=False)

    def forward(self, tokens: torch.Tensor) -> Any:
        hidden = self.embed(tokens)
        hidden = hidden + self.positions.to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, self.mask)
        return self.head(hidden)

    # Composer looks for these names.
    def fsdp_wrap_fn(self, module: nn.Module) -> bool:
        return isinstance(module, Block)

    def activation_checkpointing_fn(self, module: nn.Module) -> bool:
        return isinstance(module, Block)

    def param_init_fn(self, module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter, std=0.3)
        if module is self:
            self.positions.copy_(torch.arange(self.positions.numel()).view_as(self.positions).sin() / 4)
            self.mask.fill_(True).triu_(1)


class Toy(nn.Module):
    """Maps a batch of tokens to its loss."""

    def __init__(self, heads: int, root_parameter: bool = False) -> None:
        super().__init__()
        self.net = Transformer(heads)
        self.gain = nn.Parameter(1 + torch.randn(_VOCABULARY) / 4) if root_parameter else None

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.net(tokens[:, :-1]).float()
        logits = logits if self.gain is None else logits * self.gain
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def layer_plan(self) -> dict[str, Any]:
        return {"net.blocks.*.qkv": ColwiseParallel(), "net.blocks.*.out": RowwiseParallel()}


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def heads_for(plans: Iterable[MeshPlan]) -> int:
    """torch 2.7 cannot split a layer unevenly by both FSDP and TP."""
    splits = [(plan.degree(SHARD) or 1) * tensor for plan in plans if (tensor := plan.degree(TENSOR))]
    return math.lcm(*splits) if splits else 3


def workload(*plans: MeshPlan, steps: int = 3, root_parameter: bool = False, **changes: Any) -> Workload:
    """The toy, sized to suit all of these plans. `changes` are fields of Workload."""
    samples = 2 * changes.get("microbatches", 1) * math.lcm(*(plan.world_size for plan in plans))
    tokens = torch.randint(
        _VOCABULARY, (steps, samples, _LENGTH + 1), generator=torch.Generator().manual_seed(0)
    )
    fields: dict[str, Any] = {
        "model": functools.partial(Toy, heads_for(plans), root_parameter),
        "batches": list(tokens),
        "loss": _loss,
        "optimizer": adamw,
        "unsharded": ["gain"],  # Composer does not shard the root
    }
    return Workload(**fields | changes)


def _loss(model: nn.Module, batch: torch.Tensor) -> Any:
    return model(batch)
