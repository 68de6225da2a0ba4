"""CUDA's fused attention, as CPU kernels. DTensor has rules for these, but not for attention's plain form."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from harness.emulation.runtime import native

_HALF = torch.float16, torch.bfloat16


def choose_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> int:
    """As torch would on an A100, within what the program has left enabled."""
    enabled = torch.backends.cuda
    fusable = all(
        part.dim() == 4 and part.numel() and len(part) == len(query) for part in (query, key, value)
    )
    if fusable and key.size(1) == value.size(1):
        plain = (
            mask is None and query.size(3) == value.size(3) and (not causal or query.size(2) == key.size(2))
        )
        if (
            enabled.flash_sdp_enabled()
            and query.dtype in _HALF
            and plain
            and query.size(1) % key.size(1) == 0
        ):
            return int(SDPBackend.FLASH_ATTENTION.value)
        if (
            enabled.mem_efficient_sdp_enabled()
            and query.dtype != torch.float64
            and query.size(1) == key.size(1)
        ):
            return int(SDPBackend.EFFICIENT_ATTENTION.value)
    if not (enabled.math_sdp_enabled() or enabled.cudnn_sdp_enabled()):
        raise RuntimeError("No available kernel. Aborting execution.")
    return int(SDPBackend.MATH.value)


def _widened(query: Tensor, *others: Tensor) -> list[Tensor]:
    """In float32, with a key and a value for each of the query's heads."""
    return [part.float().repeat_interleave(query.size(1) // part.size(1), 1) for part in (query, *others)]


def _scores(query: Tensor, key: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool, device="cpu").triu(1), -math.inf)
    return scores if bias is None else scores + bias


def _kept(like: Tensor, dropout: float, seed: Tensor) -> Tensor | float:
    if not dropout:
        return 1.0
    generator = torch.Generator().manual_seed(int(seed.view(torch.int64).flatten()[0]))
    return (torch.rand(like.shape, generator=generator, device="cpu") >= dropout) / max(1 - dropout, 1e-30)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: Any
) -> tuple[Tensor, Tensor, Tensor]:
    seed = torch.zeros((), dtype=torch.int64, device="cpu")
    if dropout:
        seed.fill_(native.kernel_seed() >> 1)
    wide_query, key, value = _widened(query, key, value)
    scores = _scores(wide_query, key, bias, causal, query.size(3) ** -0.5 if scale is None else scale)
    log_sums = scores.logsumexp(3).nan_to_num(nan=math.nan, neginf=0.0)  # a row may be masked whole
    result = ((scores - log_sums[..., None]).exp() * _kept(scores, dropout, seed)) @ value
    # CUDA's kernels write positions before heads, and programs rely on that to `view` the result.
    return result.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2), log_sums, seed


def _backward(
    gradient: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    result: Tensor,
    log_sums: Tensor,
    seed: Tensor,
    settings: tuple[float, bool, Any],
) -> list[Tensor]:
    """For the query, the key, the value and the scores."""
    (query, key, value), gradient, (dropout, causal, scale) = _widened(*inputs), gradient.float(), settings
    scale = query.size(3) ** -0.5 if scale is None else scale
    weights = (_scores(query, key, bias, causal, scale) - log_sums[..., : query.size(2), None]).exp()
    kept = _kept(weights, dropout, seed)
    of_scores = weights * (gradient @ value.mT * kept - (gradient * result).sum(3, keepdim=True))
    wide = of_scores @ key * scale, of_scores.mT @ query * scale, (weights * kept).mT @ gradient
    narrow = [
        torch.empty_like(part).copy_(found.unflatten(1, (part.size(1), -1)).sum(2))
        for part, found in zip(inputs, wide, strict=True)
    ]
    return [*narrow, of_scores.to(result.dtype)]


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    with_log_sums: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    result, log_sums, seed = _forward(query, key, value, bias, dropout, causal, scale)
    log_sums = torch.nn.functional.pad(log_sums, (0, -query.size(2) % 32))  # the shape that tracing expects
    return result, log_sums if with_log_sums else log_sums[..., :0], seed, torch.zeros_like(seed)


def _efficient_backward(*args: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    gradient, query, key, value, bias, result, log_sums, seed, _, dropout, wanted, *causal = args
    settings = dropout, any(causal), scale
    found = _backward(gradient, (query, key, value), bias, result, log_sums, seed, settings)
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    result, log_sums, seed = _forward(query, key, value, None, dropout, causal, scale)
    state, unused = seed.repeat(2).view(torch.uint64), seed.new_zeros((), dtype=torch.uint64)
    return result, log_sums, None, None, query.size(2), key.size(2), state, unused, query.new_empty(0)


def _flash_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    gradient, query, key, value, result, log_sums, *_, dropout, causal, state, _ = args
    return tuple(
        _backward(gradient, (query, key, value), None, result, log_sums, state, (dropout, causal, scale))[:3]
    )


ON_HOST: dict[str, Any] = {
    "aten::_scaled_dot_product_efficient_attention": _efficient,
    "aten::_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "aten::_scaled_dot_product_flash_attention": _flash,
    "aten::_scaled_dot_product_flash_attention_backward": _flash_backward,
}
