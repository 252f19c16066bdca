"""Attention over one span of a flat row, on any device. The span's queries are the last of its keys."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_CPU_BLOCK = 768  # the fewest queries for which the CPU's kernel takes its largest tiles


class AttentionSpec(NamedTuple):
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
    query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor | None, mask: Tensor | None = None
) -> Tensor:
    """Take and return (1, heads, tokens, width). `mask` stands in for the spec's own."""
    queries, keys = query.shape[2], key.shape[2]
    by_hand = bool(spec.softcap) or sinks is not None
    is_plainly_causal = spec.causal and mask is None and not (by_hand or spec.is_local(keys))
    if is_plainly_causal and query.is_cpu and keys > 1024 and keys - queries > queries / 4:
        return _attend_after_long_prefix(query, key, value, spec)
    needs_causal_mask = spec.causal and (by_hand or _mask_beats_idle_queries(queries, keys, query.device))
    if mask is None and (spec.is_local(keys) or needs_causal_mask):
        mask = _mask(spec, queries, keys, query.device)
    if by_hand:
        return attend_by_hand(query, key, value, spec, sinks, mask)[0]
    causal, prefix = spec.causal and mask is None, keys - queries
    if causal and prefix:  # `is_causal` aligns at the upper left, so the prefix gets idle queries
        query = functional.pad(query, (0, 0, prefix, 0))
    grouped = query.shape[1] != key.shape[1]
    if grouped and query.device.type != "cpu" and (mask is not None or key.shape[-1] != value.shape[-1]):
        key, value = repeat_heads(query, key, value)  # or it would fall back to the slowest kernel
        grouped = False
    output = functional.scaled_dot_product_attention(
        query, key, value, mask, spec.dropout, is_causal=causal, scale=spec.scale, enable_gqa=grouped
    )
    return output[:, :, prefix:] if causal and prefix else output


def _attend_after_long_prefix(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """A block of queries at a time, with the keys up to its end, since a mask saves no work."""
    outputs, end = [], key.shape[2] - query.shape[2]
    for block in query.chunk(max(query.shape[2] // _CPU_BLOCK, 1), dim=2):
        end += block.shape[2]
        outputs.append(_attend_at_lower_right(block, key[:, :, :end], value[:, :, :end], spec))
    return torch.cat(outputs, dim=2)


def _attend_at_lower_right(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
    """With the queries reversed, each row of the mask is the row above, shifted by one. So it takes no memory."""
    queries, keys = query.shape[2], key.shape[2]
    line = query.new_zeros(queries + keys - 1)
    line[keys:] = -torch.inf
    mask, grouped = line.as_strided((queries, keys), (1, 1)), query.shape[1] != key.shape[1]
    output = functional.scaled_dot_product_attention(
        query.flip(2), key, value, mask, spec.dropout, scale=spec.scale, enable_gqa=grouped
    )
    return output.flip(2)


def attend_by_hand(
    query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, sinks: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the weights, with what SDPA lacks: a soft cap on the scores, and a sink for each head."""
    key, value = repeat_heads(query, key, value)
    scores = query * spec.scale @ key.mT
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    if mask is not None:
        scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : key.shape[2]]
    weights = functional.dropout(weights.to(value.dtype), spec.dropout, training=spec.dropout > 0)
    return weights @ value, weights


def repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Give each head of the query a key and a value of its own."""
    groups = query.shape[1] // key.shape[1]
    return (key, value) if groups == 1 else (key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1))


def _mask_beats_idle_queries(queries: int, keys: int, device: torch.device) -> bool:
    """With `is_causal`, a CPU skips few keys in a short span."""
    return keys - queries > (queries / 8 if device.type == "cpu" and keys <= 1024 else queries)


def _mask(spec: AttentionSpec, queries: int, keys: int, device: torch.device) -> Tensor:
    key_at = torch.arange(keys, device=device)
    query_at = key_at[keys - queries :, None]
    mask = key_at <= query_at if spec.causal else torch.ones(queries, keys, dtype=torch.bool, device=device)
    if spec.window:  # transformers counts the token itself in a causal window, and not in another
        mask &= key_at > query_at - spec.window if spec.causal else (key_at - query_at).abs() <= spec.window
    if spec.chunk:
        mask &= key_at // spec.chunk == query_at // spec.chunk
    return mask
