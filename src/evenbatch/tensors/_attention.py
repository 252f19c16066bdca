"""An attention implementation for transformers that attends within each span of a flat row.

Time and memory follow the sum of the samples' squares, since no mask or score over the whole row is ever made. Any
other call, such as a padded batch or `generate`, runs as plain SDPA, or by hand if it has a soft cap or sinks.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from evenbatch._support.modes import without_cudnn_attention
from evenbatch.tensors._kernels import Case, Kernel, choice_for
from evenbatch.tensors._opaque import as_operator
from evenbatch.tensors._positions import with_own_temperature
from evenbatch.tensors._row import Row, call
from evenbatch.tensors._spans import Rule, attend_by_hand, attend_span

ATTENTION = "evenbatch"
UNCAPPED = "_evenbatch_uncapped"  # marks a layer that was on SDPA, which leaves its soft cap out. So must we


def register_attention() -> None:
    AttentionInterface.register(ATTENTION, _attend)
    AttentionMaskInterface.register(ATTENTION, _mask)


class _Pattern:
    """Stands in for a flat row's mask where that is more than causal: a window, chunks, or a model's own function."""

    def __init__(self, recipe: dict[str, Any]) -> None:
        self.recipe = recipe if recipe.get("use_vmap") else None
        size = 0 if self.recipe else recipe["local_size"]
        chunked = size == getattr(recipe["config"], "attention_chunk_size", None)
        self.window: int = 0 if chunked else size
        self.chunk: int = size if chunked else 0


def _mask(**recipe: Any) -> Tensor | _Pattern | None:
    if call.row is None:
        return sdpa_mask(**recipe)
    return _Pattern(recipe) if recipe.get("local_size") or recipe.get("use_vmap") else None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    flat_row: Row | None = None,
    sample_lengths: list[int] | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Take (1, heads, tokens, width), and return (1, tokens, heads, width). The row comes in either keyword."""
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    softcap = 0.0 if hasattr(module, UNCAPPED) else options.get("softcap") or 0.0
    rule = Rule(causal, scale, options.get("dropout") or 0.0, softcap=softcap)
    row, sinks = flat_row if sample_lengths is None else Row.of(sample_lengths), options.get("s_aux")
    if row is None:
        if call.row is not None:
            raise ValueError("the samples' boundaries do not reach its attention")
        if not rule.softcap and sinks is None:
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        if attention_mask is None and causal and query.shape[2] > 1:  # transformers left it to SDPA's `is_causal`
            attention_mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
        mixed, weights = attend_by_hand(query, key, value, rule, sinks, attention_mask)
        return mixed.transpose(1, 2).contiguous(), weights

    if isinstance(attention_mask, Tensor) or options.get("position_bias") is not None:
        raise ValueError("its attention takes a mask or a bias over the whole row")
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise ValueError("the boundaries do not describe the row that its attention was given")
    recipe = attention_mask and attention_mask.recipe
    if attention_mask is not None:
        rule = Rule(causal, scale, rule.dropout, attention_mask.window, attention_mask.chunk, softcap)
    if row.keys is not None:
        if recipe or not causal:
            raise ValueError("its attention is not plainly causal, so samples cannot share a prefix")
        key, value = (
            held.transpose(1, 2).index_select(1, row.keys.to(held.device)).transpose(1, 2) for held in (key, value)
        )
    # Under autocast, rotary positions leave the query and key in float32.
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    inputs = [held.to(dtype) for held in (with_own_temperature(module, query, row), key, value)]
    inputs, bounds = inputs if sinks is None else [*inputs, sinks], [row.bounds, row.key_bounds, row.used]
    if torch.compiler.is_compiling() and not recipe:
        return _attend_opaquely(inputs, bounds, rule), None
    return _attend_row(inputs, bounds, rule, recipe), None


def _attend_row(inputs: list[Tensor], bounds: list[Tensor], rule: Rule, recipe: dict[str, Any] | None = None) -> Tensor:
    """The filling of `concat(length=)` gets zeros."""
    (query, key, value, *sinks), (starts, key_starts, used) = inputs, (held.numpy() for held in bounds)
    if starts[-1] != query.shape[2]:
        raise ValueError("the boundaries do not describe the row that its attention was given")
    kept = (starts[1:] > starts[:-1]) & (starts[1:] <= used)
    queries, keys = ((held[1:] - held[:-1])[kept].tolist() for held in (starts, key_starts))
    if filling := query.shape[2] - sum(queries):
        query, key, value = (held[:, :, :-filling] for held in (query, key, value))

    if not rule.is_local(max(keys, default=0)):
        rule = rule._replace(window=0, chunk=0)
    if not queries:  # empty, but in the graph
        mixed = (query @ key.mT.sum(1, keepdim=True) @ value.sum(1, keepdim=True)).transpose(1, 2)
    elif not (recipe or sinks) and (kernel := _kernel_for(query, key, value, rule)):
        mixed = kernel(query, key, value, queries, keys, rule)
    else:
        spans = zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), starts[:-1][kept], strict=True)
        with without_cudnn_attention():
            pieces = [
                attend_span(*span, rule, sinks[0] if sinks else None, _own_mask(recipe, start, span[0].shape[2]))  # type: ignore[call-arg]
                for *span, start in spans
            ]
        mixed = torch.cat([piece.transpose(1, 2) for piece in pieces], dim=1)
    return nn.functional.pad(mixed, (0, 0, 0, 0, 0, filling)) if filling else mixed


_attend_opaquely = as_operator(_attend_row)


def _own_mask(recipe: dict[str, Any] | None, start: int, length: int) -> Tensor | None:
    if recipe is None:
        return None
    place = {"q_length": length, "kv_length": length, "q_offset": int(start), "kv_offset": int(start)}
    return sdpa_mask(**recipe | place | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _kernel_for(query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Kernel | None:
    """PyTorch has none for a CPU, a soft cap or chunks."""
    if not query.is_cuda or rule.softcap or rule.chunk:
        return None
    widths, grouped = (query.shape[-1], value.shape[-1]), query.shape[1] != key.shape[1]
    case = Case(query.device, query.dtype, *widths, grouped, rule.causal, bool(rule.window), bool(rule.dropout))
    return choice_for(case).kernel
