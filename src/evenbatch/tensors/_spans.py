"""Attention over one span of a flat row, on any device. The span's queries are the last of its keys."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class Rule(NamedTuple):
    """How a layer attends. A `window`, `chunk` or `softcap` of 0 is none."""

    causal: bool
    scale: float
    dropout: float = 0.0
    window: int = 0
    chunk: int = 0
    softcap: float = 0.0

    def is_local(self, keys: int) -> bool:
        return 0 < (self.window or self.chunk) < keys


def attend_span(
    query: Tensor, key: Tensor, value: Tensor, rule: Rule, sinks: Tensor | None, mask: Tensor | None = None
) -> Tensor:
    """Take and return (1, heads, tokens, width). `mask` stands in for the rule's own."""
    queries, keys = query.shape[2], key.shape[2]
    # With dropout a CPU has no fused kernel, and SDPA's fallback takes longer than the same steps by hand.
    by_hand = bool(rule.softcap) or sinks is not None or _is_slow_to_drop(value, rule.dropout)
    prefix = keys - queries
    if mask is None and (rule.is_local(keys) or (rule.causal and (by_hand or _mask_pays(queries, keys, query.device)))):
        mask = _mask(rule, queries, keys, query.device)
    if by_hand:
        return attend_by_hand(query, key, value, rule, sinks, mask)[0]
    causal = rule.causal and mask is None
    if causal and prefix:  # `is_causal` aligns at the upper left. A few idle queries cost less than a mask does
        query = functional.pad(query, (0, 0, prefix, 0))
    grouped = query.shape[1] != key.shape[1]
    if grouped and query.device.type != "cpu" and (mask is not None or key.shape[-1] != value.shape[-1]):
        key, value, grouped = *repeated(query, key, value), False  # or it would fall back to the slowest kernel
    mixed = functional.scaled_dot_product_attention(
        query, key, value, mask, rule.dropout, is_causal=causal, scale=rule.scale, enable_gqa=grouped
    )
    return mixed[:, :, prefix:] if causal and prefix else mixed


def attend_by_hand(
    query: Tensor, key: Tensor, value: Tensor, rule: Rule, sinks: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the weights, with what SDPA lacks: a soft cap on the scores, and a sink for each head."""
    key, value = repeated(query, key, value)
    scores = query * rule.scale @ key.mT
    if rule.softcap:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    if mask is not None:
        scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : key.shape[2]]
    weights = _dropped(weights.to(value.dtype), rule.dropout)
    return weights @ value, weights


def _is_slow_to_drop(tensor: Tensor, share: float) -> bool:
    return 0 < share < 1 and tensor.is_cpu and tensor.dtype == torch.float32 and not torch.compiler.is_compiling()


def _dropped(weights: Tensor, share: float) -> Tensor:
    """Dropout. On a CPU NumPy draws faster than PyTorch, which gives the seed so that the draws can be repeated."""
    if not _is_slow_to_drop(weights, share):
        return functional.dropout(weights, share, training=share > 0)
    generator, count = np.random.SFC64(int(torch.randint(1 << 62, (), device="cpu"))), weights.numel()
    kept = generator.random_raw(-(-count // 2)).view(np.uint32)[:count] >= int(share * 2**32)
    return weights * torch.from_numpy(kept * np.float32(1 / (1 - share))).view(weights.shape)


def _mask_pays(queries: int, keys: int, device: torch.device) -> bool:
    """Against idle queries for the prefix, with `is_causal`. A CPU skips few keys in a short span."""
    return keys - queries > (queries / 8 if device.type == "cpu" and keys <= 1024 else queries)


def repeated(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    groups = query.shape[1] // key.shape[1]
    return (key, value) if groups == 1 else (key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1))


def _mask(rule: Rule, queries: int, keys: int, device: torch.device) -> Tensor:
    seen = torch.arange(keys, device=device)
    seer = seen[keys - queries :, None]
    mask = seen <= seer if rule.causal else torch.ones(queries, keys, dtype=torch.bool, device=device)
    if rule.window:  # transformers counts the token itself in a causal window, and not in another
        mask &= seen > seer - rule.window if rule.causal else (seen - seer).abs() <= rule.window
    if rule.chunk:
        mask &= seen // rule.chunk == seer // rule.chunk
    return mask
