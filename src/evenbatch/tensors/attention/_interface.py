"""An attention implementation for transformers that attends within each span of a flat row.

Time and memory follow the sum of the samples' squares, since no mask or score over the whole row is ever made. Any
other call, such as a padded batch or `generate`, runs as plain SDPA, or by hand if it has a soft cap or sinks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from evenbatch._support.modes import without_cudnn_attention
from evenbatch.tensors._row import FlatRow, in_progress
from evenbatch.tensors.attention._backends import choose_backend
from evenbatch.tensors.attention._kernels import AttentionKind, Kernel
from evenbatch.tensors.attention._masks import MaskPattern, make_mask
from evenbatch.tensors.attention._operator import as_operator
from evenbatch.tensors.attention._spans import AttentionSpec, attend_by_hand, attend_span

ATTENTION = "evenbatch"
ADJUSTMENTS = "_evenbatch_adjustments"  # the attribute of an attention layer that has any
_OTHER_ROW = "the boundaries do not describe the row that its attention was given"


class Adjustments(NamedTuple):
    """What a particular model's layer needs."""

    ignores_softcap: bool = False
    rescale_query: Callable[[Any, Tensor, FlatRow], Tensor] | None = None  # from the layer, its query and the row


def register_attention() -> None:
    AttentionInterface.register(ATTENTION, _attend)
    AttentionMaskInterface.register(ATTENTION, make_mask)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    flat_row: FlatRow | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Take (1, heads, tokens, width), and return (1, tokens, heads, width)."""
    adjustments = getattr(module, ADJUSTMENTS, None) or Adjustments()
    spec, sinks = _spec_of(module, query, options, adjustments), options.get("s_aux")
    if flat_row is None:
        return _attend_padded(module, query, key, value, attention_mask, spec, options)

    if isinstance(attention_mask, Tensor) or options.get("position_bias") is not None:
        raise ValueError("its attention takes a mask or a bias over the whole row")
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise ValueError(_OTHER_ROW)
    custom_mask = attention_mask if attention_mask is not None and attention_mask.is_custom else None
    if attention_mask is not None:
        spec = AttentionSpec(
            spec.causal, spec.scale, spec.dropout, attention_mask.window, attention_mask.chunk, spec.softcap
        )
    if adjustments.rescale_query is not None:
        query = adjustments.rescale_query(module, query, flat_row)
    # Under autocast, rotary positions leave the query and key in float32.
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if flat_row.gather_keys is not None:
        if custom_mask or not spec.causal:
            raise ValueError("its attention is not plainly causal, so samples cannot share a prefix")
        key, value = (flat_row.gather_keys(states.transpose(1, 2)).transpose(1, 2) for states in (key, value))
    inputs = [query, key, value] if sinks is None else [query, key, value, sinks]
    if flat_row.attend_across_ranks is not None:
        if custom_mask:
            raise ValueError("Its attention is not plainly causal, so a sample cannot be split over ranks.")
        return flat_row.attend_across_ranks(inputs, spec), None
    if torch.compiler.is_compiling() and not custom_mask:
        return _attend_as_operator(inputs, list(flat_row.bounds), spec), None
    return attend_row(inputs, list(flat_row.bounds), spec, custom_mask), None


def _spec_of(module: nn.Module, query: Tensor, options: dict[str, Any], adjustments: Adjustments) -> AttentionSpec:
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    softcap = 0.0 if adjustments.ignores_softcap else options.get("softcap") or 0.0
    return AttentionSpec(causal, scale, options.get("dropout") or 0.0, softcap=softcap)


def _attend_padded(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    spec: AttentionSpec,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    if in_progress.row is not None:
        raise ValueError("the samples' boundaries do not reach its attention")
    if not spec.softcap and options.get("s_aux") is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if mask is None and spec.causal and query.shape[2] > 1:  # transformers left it to SDPA's `is_causal`
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    output, weights = attend_by_hand(query, key, value, spec, options.get("s_aux"), mask)
    return output.transpose(1, 2).contiguous(), weights


def attend_row(
    inputs: list[Tensor], bounds: list[Tensor], spec: AttentionSpec, custom_mask: MaskPattern | None = None
) -> Tensor:
    """`inputs` are the query, key, value and perhaps sinks. The filling of `concat(length=)` gets zeros."""
    query, key, value, *sinks = inputs
    starts, key_starts, used = (numbers.numpy() for numbers in bounds)
    if starts[-1] != query.shape[2]:
        raise ValueError(_OTHER_ROW)
    is_real = (starts[1:] > starts[:-1]) & (starts[1:] <= used)
    queries, keys = ((edges[1:] - edges[:-1])[is_real].tolist() for edges in (starts, key_starts))
    if filling := query.shape[2] - sum(queries):
        query, key, value = (states[:, :, :-filling] for states in (query, key, value))

    if not spec.is_local(max(keys, default=0)):
        spec = spec._replace(window=0, chunk=0)
    if not queries:  # empty, but in the graph
        output = (query @ key.mT.sum(1, keepdim=True) @ value.sum(1, keepdim=True)).transpose(1, 2)
    elif not (custom_mask or sinks) and (kernel := _kernel_for(query, key, value, spec)):
        output = kernel(query, key, value, queries, keys, spec)
    else:
        spans = zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), strict=True)
        places = zip(starts[:-1][is_real].tolist(), queries, strict=True)
        masks = (None if custom_mask is None else custom_mask.of_span(*place) for place in places)
        with without_cudnn_attention():
            pieces = [
                attend_span(*span, spec, sinks[0] if sinks else None, mask)
                for span, mask in zip(spans, masks, strict=True)
            ]
        output = torch.cat([piece.transpose(1, 2) for piece in pieces], dim=1)
    return nn.functional.pad(output, (0, 0, 0, 0, 0, filling)) if filling else output


_attend_as_operator = as_operator(attend_row)


def _kernel_for(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Kernel | None:
    """PyTorch has none for a CPU, a soft cap or chunks."""
    if not query.is_cuda or spec.softcap or spec.chunk:
        return None
    widths, grouped = (query.shape[-1], value.shape[-1]), query.shape[1] != key.shape[1]
    kind = AttentionKind(
        query.device, query.dtype, *widths, grouped, spec.causal, bool(spec.window), bool(spec.dropout)
    )
    return choose_backend(kind).kernel
