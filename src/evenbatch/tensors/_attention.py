"""An attention implementation for transformers that attends within each sample of a flat row.

Time and memory follow the sum of the samples' squares, since no mask or score over the whole row is ever made. Any
other call, such as a padded batch or `generate`, runs as plain SDPA.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import varlen
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "evenbatch"

# For each model that has been entered, whether it has a flat row. Masks are made with no sight of the keywords.
_flat: ContextVar[tuple[bool, ...]] = ContextVar("flat", default=())


def register_attention() -> None:
    AttentionInterface.register(ATTENTION, _attend)
    AttentionMaskInterface.register(ATTENTION, _mask)


def install(model: nn.Module) -> list[torch.utils.hooks.RemovableHandle]:
    """Hook every transformers model inside `model`, as callers enter at any of them."""
    register_attention()
    hooks = []
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and _enter not in module._forward_pre_hooks.values():
            hooks.append(module.register_forward_pre_hook(_enter, with_kwargs=True))
            hooks.append(module.register_forward_hook(_leave, always_call=True))
    return hooks


def is_installed(model: Any) -> bool:
    """A config that is shared with another model can have the name without the hooks."""
    return _enter in model._forward_pre_hooks.values() and model.config._attn_implementation == ATTENTION


def _enter(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    bounds = kwargs.get("cu_seq_lens_q")
    _flat.set((*_flat.get(), bounds is not None))
    if bounds is None or "sample_lengths" in kwargs:
        return None
    if model.config._attn_implementation != ATTENTION:
        raise ValueError("The model's attention was changed after padding_free. Call padding_free(model) again.")
    if kwargs.get("attention_mask") is not None or kwargs.get("position_ids") is None:
        raise ValueError("A flat row needs position_ids and no attention_mask. Pass what tensors.concat returns.")
    lengths = bounds.diff().tolist()  # once, as on a GPU this waits
    positions = _own_positions(model, kwargs.get("input_ids", args[0] if args else None), kwargs["position_ids"])
    cache = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
    return args, {**kwargs, **cache, "position_ids": positions, "sample_lengths": lengths}


def _leave(*_: object) -> None:
    _flat.set(_flat.get()[:-1])


def padding_position(model: Any) -> int | None:
    """RoBERTa and its kin count positions from their padding token's id plus one, and do not count that token."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)


def _own_positions(model: Any, ids: Tensor | None, positions: Tensor) -> Tensor:
    padding = padding_position(model)
    if padding is None or positions[0, 0] != 0:
        return positions
    counted = torch.ones_like(positions) if ids is None else (ids != padding).long()
    so_far = counted.cumsum(-1)
    before_sample = ((so_far - counted) * (positions == 0)).cummax(-1).values
    return (so_far - before_sample) * counted + int(padding)


@dataclass(frozen=True)
class _Pattern:
    """A mask that is more than causal, such as a sliding window, to be made for one sample at a time."""

    recipe: dict[str, Any]

    def of(self, start: int, length: int) -> Tensor | None:
        if not self.recipe.get("use_vmap") and length < self.recipe["local_size"]:
            return None
        place = {"q_length": length, "kv_length": length, "q_offset": start, "kv_offset": start}
        return sdpa_mask(**self.recipe | place | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _mask(**recipe: Any) -> Tensor | _Pattern | None:
    if not any(_flat.get()):
        return sdpa_mask(**recipe)
    return _Pattern(recipe) if recipe.get("local_size") or recipe.get("use_vmap") else None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    sample_lengths: list[int] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Take (1, heads, tokens, width), and return (1, tokens, heads, width)."""
    if sample_lengths is None:
        if any(_flat.get()):
            raise ValueError("the samples' boundaries do not reach its attention")
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if isinstance(attention_mask, Tensor) or options.get("position_bias") is not None:
        raise ValueError("its attention takes a mask or a bias over the whole row")
    if (len(query), query.shape[2], key.shape[2]) != (1, sum(sample_lengths), sum(sample_lengths)):
        raise ValueError("the boundaries do not describe the row that its attention was given")

    starts = accumulate(sample_lengths, initial=0)
    masks = [attention_mask and attention_mask.of(*span) for span in zip(starts, sample_lengths, strict=False)]
    plain = all(mask is None for mask in masks) and not options.get("dropout") and options.get("softcap") is None
    if plain and _has_kernel(query, value):
        return _in_one_kernel(module, query, key, value, max(sample_lengths), options), None
    pieces = (tensor.split(sample_lengths, dim=2) for tensor in (query, key, value))
    samples = [sample for sample in zip(*pieces, masks, strict=True) if sample[0].shape[2]]
    return torch.cat([sdpa_attention_forward(module, *sample, **options)[0] for sample in samples], dim=1), None


def _has_kernel(query: Tensor, value: Tensor) -> bool:
    """Whether FlashAttention takes these."""
    width = query.shape[-1]
    fits = value.dtype in (torch.bfloat16, torch.float16) and value.shape[-1] == width <= 128 and width % 8 == 0
    return fits and query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _in_one_kernel(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, longest: int, options: dict[str, Any]
) -> Tensor:
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    # Under autocast, rotary positions leave the query and key in float32.
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype).contiguous() for tensor in (query, key, value))
    bounds = options["cu_seq_lens_q"].to(query.device, torch.int32)
    shape = {"window_size": (-1, 0 if causal else -1), "enable_gqa": query.shape[1] != key.shape[1]}
    attend: Any = varlen.varlen_attn
    mixed: Tensor = attend(query, key, value, bounds, bounds, longest, longest, scale=options.get("scaling"), **shape)
    return mixed[None]
