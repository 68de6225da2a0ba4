"""CUDA's fused attention, as CPU kernels. DTensor has rules for these, but not for attention's plain form."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from harness.emulation import devices
from harness.emulation.runtime import native
from harness.emulation.unsupported import GPU_REFUSES

_HALF = torch.float16, torch.bfloat16
_WIDEST_FLASH_HEAD = 256
_SCORES_AT_ONCE = 1 << 20  # a GPU never holds them all either


def choose_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> int:
    """After sdp_utils.cpp, within what the program has left enabled. cuDNN's kernel runs as another."""
    enabled, parts = torch.backends.cuda, (query, key, value)
    is_modern, is_half = devices.model.capability >= (8, 0), query.dtype in _HALF
    fusable = all(
        part.dim() == 4
        and part.numel()
        and len(part) == len(query)
        and (part.stride(3) == 1 or part.size(3) == 1)
        for part in parts
    )
    if fusable and key.size(1) == value.size(1) and query.size(1) % key.size(1) == 0:
        suits_flash = is_modern and is_half and query.size(3) <= _WIDEST_FLASH_HEAD
        plain = (
            mask is None and query.size(3) == value.size(3) and (not causal or query.size(2) == key.size(2))
        )
        if enabled.flash_sdp_enabled() and suits_flash and plain:
            return int(SDPBackend.FLASH_ATTENTION.value)
        alignment = 8 if is_half else 4 if is_modern else 1
        has_dtype = query.dtype in (torch.float32, torch.float16) or (is_half and is_modern)
        is_aligned = all(part.size(3) % alignment == 0 for part in parts)
        if enabled.mem_efficient_sdp_enabled() and has_dtype and is_aligned and query.size(1) == key.size(1):
            return int(SDPBackend.EFFICIENT_ATTENTION.value)
        if not enabled.math_sdp_enabled() and enabled.cudnn_sdp_enabled() and suits_flash and is_aligned:
            return int((SDPBackend.FLASH_ATTENTION if plain else SDPBackend.EFFICIENT_ATTENTION).value)
    if not enabled.math_sdp_enabled():
        raise RuntimeError(f"No available kernel. Aborting execution. {GPU_REFUSES}")
    return int(SDPBackend.MATH.value)


def why_not_flash(args: list[Any]) -> str:
    if args[0].dtype not in _HALF or devices.model.capability < (8, 0):
        return "FlashAttention only supports fp16 and bf16, on Ampere GPUs or newer."
    if args[0].size(3) > _WIDEST_FLASH_HEAD:
        return f"FlashAttention only supports head dimension at most {_WIDEST_FLASH_HEAD}."
    return ""


def _widened(query: Tensor, *others: Tensor) -> list[Tensor]:
    """In float32, with a key and a value for each of the query's heads."""
    return [part.float().repeat_interleave(query.size(1) // part.size(1), 1) for part in (query, *others)]


def _blocks(
    query: Tensor, key: Tensor, bias: Tensor | None, seed: Tensor, settings: tuple[float, bool, Any]
) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
    """A few queries at a time: which they are, their scores, and dropout's factor for each score."""
    dropout, causal, scale = settings
    generator = torch.Generator().manual_seed(int(seed.view(torch.int64).flatten()[0])) if dropout else None
    step = max(_SCORES_AT_ONCE // key.shape[:3].numel(), 16)
    for start in range(0, query.size(2), step):
        rows = slice(start, min(start + step, query.size(2)))
        scores = (query[:, :, rows] * _scale(query, scale)) @ key.mT
        if causal:
            future = torch.ones(scores.shape[2:], dtype=torch.bool, device="cpu").triu(start + 1)
            scores.masked_fill_(future, -math.inf)
        if bias is not None:
            scores += bias.expand(*query.shape[:3], key.size(2))[:, :, rows]
        if generator:
            draws = torch.rand(scores.shape, generator=generator, device="cpu")
        yield rows, scores, (draws >= dropout) / max(1 - dropout, 1e-30) if generator else 1.0


def _scale(query: Tensor, given: float | None) -> float:
    return float(query.size(3) ** -0.5) if given is None else given


def _forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, causal: bool, scale: Any
) -> tuple[Tensor, Tensor, Tensor]:
    seed = torch.full((), native.kernel_seed() >> 1 if dropout else 0, dtype=torch.int64, device="cpu")
    # CUDA's kernels write positions before heads, and programs rely on that to `view` the result.
    result = query.new_empty(len(query), query.size(2), query.size(1), value.size(3)).transpose(1, 2)
    query, key, value = _widened(query, key, value)
    log_sums = query.new_empty(query.shape[:3])
    for rows, scores, kept in _blocks(query, key, bias, seed, (dropout, causal, scale)):
        log_sums[:, :, rows] = scores.logsumexp(3).nan_to_num(nan=math.nan, neginf=0.0)  # if masked whole
        result[:, :, rows] = scores.sub_(log_sums[:, :, rows, None]).exp_().mul_(kept) @ value
    return result, log_sums, seed


def _backward(
    gradient: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    saved: tuple[Tensor, Tensor, Tensor],
    settings: tuple[float, bool, Any],
    for_bias: bool = False,
) -> list[Tensor | None]:
    """For the query, the key, the value and the bias."""
    (query, key, value), gradient, (result, log_sums, seed) = _widened(*inputs), gradient.float(), saved
    wide, scale = [torch.zeros_like(part) for part in (query, key, value)], _scale(query, settings[2])
    of_bias = result.new_empty(*query.shape[:3], key.size(2)) if for_bias else None
    for rows, scores, kept in _blocks(query, key, bias, seed, settings):
        weights, of_rows = scores.sub_(log_sums[:, :, rows, None]).exp_(), gradient[:, :, rows]
        of_scores = (of_rows @ value.mT).mul_(kept).sub_((of_rows * result[:, :, rows]).sum(3, keepdim=True))
        wide[0][:, :, rows] = of_scores.mul_(weights) @ key * scale
        wide[1] += of_scores.mT @ query[:, :, rows] * scale
        wide[2] += weights.mul_(kept).mT @ of_rows
        if of_bias is not None:
            of_bias[:, :, rows] = of_scores
    narrow = [
        torch.empty_like(part).copy_(found.unflatten(1, (part.size(1), -1)).sum(2))
        for part, found in zip(inputs, wide, strict=True)
    ]
    return [*narrow, of_bias]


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
    found = _backward(gradient, (query, key, value), bias, (result, log_sums, seed), settings, wanted[3])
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


def _flash_backward(*args: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    gradient, query, key, value, result, log_sums, *_, dropout, causal, state, _ = args
    saved = result, log_sums, state
    return tuple(_backward(gradient, (query, key, value), None, saved, (dropout, causal, scale))[:3])


ON_HOST: dict[str, Any] = {
    "aten::_scaled_dot_product_efficient_attention": _efficient,
    "aten::_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "aten::_scaled_dot_product_flash_attention": _flash,
    "aten::_scaled_dot_product_flash_attention_backward": _flash_backward,
}
