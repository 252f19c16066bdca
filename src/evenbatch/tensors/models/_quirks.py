"""What particular models do that a flat row must allow for. Each sample gets what it would get alone."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils

from evenbatch._support.private_torch import forward_hooks
from evenbatch._support.private_transformers import attention_of
from evenbatch.tensors._row import FlatRow, in_progress
from evenbatch.tensors._transfers import to_device
from evenbatch.tensors.attention._internal import ADJUSTMENTS, Adjustments
from evenbatch.tensors.models._capabilities import class_names
from evenbatch.tensors.models._find import on_flash


def check_quirks(model: Any) -> None:
    if on_flash(model) and _tunes_temperature(model.config.get_text_config()):
        raise ValueError("its attention's temperature follows the place in the row")
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in getattr(model, "peft_config", {}).values()):
        raise ValueError("its activated LoRA sets in at one place in each row, and not in each sample")


def install_quirks(model: Any, undo: ExitStack) -> None:
    """Call it before the attention is replaced."""
    if getattr(model, "loss_type", "") is None:  # its default, less a warning that would break a compiled graph
        undo.callback(setattr, model, "loss_type", None)
        model.loss_type = "ForCausalLM"
    on_sdpa = attention_of(model.config) == "sdpa"
    for part in model.modules():
        if _adapts_to_the_longest(part) and _rotate_each_sample not in forward_hooks(part):
            undo.enter_context(part.register_forward_hook(_rotate_each_sample, with_kwargs=True))
        adjustments = Adjustments(
            ignores_softcap=on_sdpa and bool(getattr(part, "attn_logit_softcapping", None)),  # as SDPA does for Gemma 2
            rescale_query=_with_sample_temperature if _tunes_temperature(part) and not part.use_rope else None,
        )
        if any(adjustments) and not hasattr(part, ADJUSTMENTS):
            undo.callback(delattr, part, ADJUSTMENTS)
            setattr(part, ADJUSTMENTS, adjustments)


def padding_position(model: Any) -> int | None:
    """RoBERTa and its kin count positions from their padding token's id plus one, and do not count that token."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)


def model_positions(model: Any, ids: Tensor | None, positions: Tensor) -> Tensor:
    """Turn positions that count from 0 into the model's own."""
    padding = padding_position(model)
    if padding is None:
        return positions
    counted = torch.ones_like(positions) if ids is None else (ids != padding).long()
    so_far = counted.cumsum(-1)
    before_sample = ((so_far - counted) * (positions == 0)).cummax(-1).values
    return torch.where(positions[0, 0] == 0, (so_far - before_sample) * counted + int(padding), positions)


def is_rotary(model: Any) -> bool:
    """Whether it places tokens by rotation alone, so that only their distances matter."""
    config = model.config.get_text_config()
    tables = [name for name, part in model.named_modules() if isinstance(part, nn.Embedding)]
    has_table_of_positions = any("pos" in name or "wpe" in name for name in tables)
    by_layer = getattr(config, "rope_parameters", None) or {}
    has_unrotated_layer = any(by_layer.get(kind, True) is None for kind in getattr(config, "layer_types", None) or ())
    return bool(_rotary_settings(config)) and not has_unrotated_layer and not has_table_of_positions


def plain_length(model: Any) -> float:
    """The length past which a token's output depends on its column, or on the longest row of its call."""
    config = model.config.get_text_config()
    limits = [config.floor_scale - 1] if _tunes_temperature(config) else []
    for settings in _rotary_settings(config):
        if _switches_frequencies(settings) or settings.get("llama_4_scaling_beta"):
            limits.append(settings["original_max_position_embeddings"])
        if "dynamic" in settings["rope_type"]:
            limits.append(config.max_position_embeddings)
    return min(limits, default=math.inf)


def pool(backbone: Any, hidden: Tensor) -> Tensor:
    """ALBERT's pooler is only the linear layer."""
    if hasattr(backbone, "pooler_activation"):
        return backbone.pooler_activation(backbone.pooler(hidden[:, 0]))
    return backbone.pooler(hidden)


def compression_mask(layer: Any, row_mask: Any, hidden: Tensor) -> Tensor:
    """Qwen4's sparse attention takes counts of tokens for its mask. These are one sample's, in place of the row's."""
    if not isinstance(row_mask, Tensor) or row_mask.dtype != torch.int64 or not hasattr(layer, "config"):
        raise ValueError("its attention takes a mask or a bias over the whole row")
    return masking_utils.create_compression_mask(config=layer.config, inputs_embeds=hidden, attention_mask=None)


def real_tiles(pixels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """SmolVLM and Idefics give each sample as many tiles as the one with the most, by adding blank ones.

    These are the others, as one sample's.
    """
    is_real = pixels.flatten(2).any(-1)
    return (pixels[is_real][None], mask[is_real][None]) if is_real.any() else (pixels[:1, :1], mask[:1, :1])


def without_blank_tiles(batch: dict[str, Any]) -> dict[str, Any]:
    """A flat row's inputs for the towers."""
    pixels, mask = batch.get("pixel_values"), batch.get("pixel_attention_mask")
    if not (isinstance(pixels, Tensor) and isinstance(mask, Tensor) and (pixels.ndim, mask.ndim) == (5, 4)):
        return batch
    return batch | dict(zip(("pixel_values", "pixel_attention_mask"), real_tiles(pixels, mask), strict=True))


def patches_per_token(config: Any) -> float:
    """How many of a tower's patches or frames make one token of the language model."""
    tower = getattr(config, "vision_config", None)
    if tower is None:
        return 4 if getattr(config, "audio_config", None) is not None else 1
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return (tower.image_size // tower.patch_size) ** 2 / tokens
    names = ("spatial_merge_size", "scale_factor", "pooling_kernel_size")
    sides = [getattr(owner, name, None) for owner in (config, tower) for name in names]
    return next(filter(None, sides), 1 / (getattr(config, "downsample_ratio", None) or 1)) ** 2


def classifies_sequences(model: Any) -> bool:
    heads = ("ForSequenceClassification", "ForMultipleChoice")
    return hasattr(model, "base_model_prefix") and any(head in name for name in class_names(model) for head in heads)


def classifies_tokens(model: Any) -> bool:
    return any("TokenClassification" in name for name in class_names(model))


def _tunes_temperature(layer_or_config: Any) -> bool:
    return bool(getattr(layer_or_config, "attn_temperature_tuning", False))


def _with_sample_temperature(attention: Any, query: Tensor, row: FlatRow) -> Tensor:
    """Llama 4 has scaled each query by its place in the row. Scale it by its place in its sample instead."""
    tokens = query.shape[2]
    places = to_device(torch.stack([row.depths(tokens), torch.arange(tokens, device="cpu")]), query.device)
    in_sample, in_row = ((places + 1.0) / attention.floor_scale).floor().log1p() * attention.attn_scale + 1
    return query * (in_sample / in_row)[:, None]


def _adapts_to_the_longest(part: Any) -> bool:
    """Whether it is a rotary embedding that follows the longest position in a call."""
    all_settings = _rotary_settings(part.config) if hasattr(part, "rope_type") else []
    return any(_switches_frequencies(settings) or "dynamic" in settings["rope_type"] for settings in all_settings)


def _rotate_each_sample(rotary: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    if (row := in_progress.row) is None:
        return None
    inputs = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    positions, settings = inputs["position_ids"], rotary.config.rope_parameters
    settings = settings[inputs["layer_type"]] if inputs.get("layer_type") else settings
    if _switches_frequencies(settings):
        limit = settings["original_max_position_embeddings"]
        lasts = to_device(row.bounds.queries[row.span_numbers(positions.shape[-1]) + 1] - 1, positions.device)
        is_long = (positions[0, lasts] >= limit)[:, None]
        short = rotary.forward(**inputs | {"position_ids": positions.clamp(max=limit - 1)})
        return tuple(torch.where(is_long, *pair) for pair in zip(output, short, strict=True))
    limit = rotary.config.max_position_embeddings
    if "dynamic" in settings["rope_type"] and positions.max() >= limit and row.bounds.used > row.bounds.queries[1]:
        raise ValueError(
            f"A sample is longer than {limit:,} tokens, where dynamic rotary scaling would change the others in its "
            "row. Shorten it, run it alone, or use a fixed scaling such as YaRN."
        )
    return None


def _switches_frequencies(settings: dict[str, Any]) -> bool:
    """LongRoPE has one set of frequencies for short calls, and another for long ones."""
    return settings["rope_type"] == "longrope" or (settings["rope_type"] != "default" and "long_mscale" in settings)


def _rotary_settings(config: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each kind of layer."""
    top = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [settings for settings in (top, *top.values()) if isinstance(settings, dict) and "rope_type" in settings]
