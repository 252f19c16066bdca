"""Give each sample of a flat row the positions, and whatever follows from them, that it would have alone."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from evenbatch.tensors._row import Row, call
from evenbatch.tensors._transfers import sent


def padding_position(model: Any) -> int | None:
    """RoBERTa and its kin count positions from their padding token's id plus one, and do not count that token."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)


def own_positions(model: Any, ids: Tensor | None, positions: Tensor) -> Tensor:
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
    tables = [name for name, part in model.named_modules() if isinstance(part, nn.Embedding)]
    kinds = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    unrotated = any(
        kinds.get(kind, True) is None for kind in getattr(model.config.get_text_config(), "layer_types", None) or ()
    )
    return (
        bool(_rotary_settings(model.config))
        and not unrotated
        and not any("pos" in name or "wpe" in name for name in tables)
    )


def plain_length(model: Any) -> float:
    """The length past which a token's output depends on its column, or on the longest row of its call."""
    config = model.config.get_text_config()
    limits = [config.floor_scale - 1] if getattr(config, "attn_temperature_tuning", False) else []
    for settings in _rotary_settings(config):
        if _switches(settings) or settings.get("llama_4_scaling_beta"):
            limits.append(settings["original_max_position_embeddings"])
        if "dynamic" in settings["rope_type"]:
            limits.append(config.max_position_embeddings)
    return min(limits, default=math.inf)


def with_own_temperature(attention: Any, query: Tensor, row: Row) -> Tensor:
    """Llama 4 has scaled each query by its place in the row. Scale it by its place in its sample instead."""
    if not getattr(attention, "attn_temperature_tuning", False) or attention.use_rope:
        return query
    places = sent(torch.stack([row.depths(query.shape[2]), torch.arange(query.shape[2], device="cpu")]), query.device)
    own, given = ((places + 1.0) / attention.floor_scale).floor().log1p() * attention.attn_scale + 1
    return query * (own / given)[:, None]


def hook_rotaries(model: Any) -> list[RemovableHandle]:
    """Watch the rotary embeddings that adapt to the longest position in a call."""
    return [
        part.register_forward_hook(_for_each_sample, with_kwargs=True)
        for part in model.modules()
        if hasattr(part, "rope_type")
        and _for_each_sample not in part._forward_hooks.values()
        and any(_switches(held) or "dynamic" in held["rope_type"] for held in _rotary_settings(part.config))
    ]


def _for_each_sample(rotary: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    if (row := call.row) is None:
        return None
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    positions, settings = given["position_ids"], rotary.config.rope_parameters
    settings = settings[given["layer_type"]] if given.get("layer_type") else settings
    if _switches(settings):
        limit = settings["original_max_position_embeddings"]
        lasts = sent(row.bounds[row.spans(positions.shape[-1]) + 1] - 1, positions.device)
        long = (positions[0, lasts] >= limit)[:, None]
        short = rotary.forward(**given | {"position_ids": positions.clamp(max=limit - 1)})
        return tuple(torch.where(long, *pair) for pair in zip(output, short, strict=True))
    limit = rotary.config.max_position_embeddings
    if "dynamic" in settings["rope_type"] and positions.max() >= limit and row.used > row.bounds[1]:
        raise ValueError(
            f"A sample is longer than {limit:,} tokens, where dynamic rotary scaling would change the others in its "
            "row. Shorten it, run it alone, or use a fixed scaling such as YaRN."
        )
    return None


def _switches(settings: dict[str, Any]) -> bool:
    """LongRoPE has one set of frequencies for short calls, and another for long ones."""
    return settings["rope_type"] == "longrope" or (settings["rope_type"] != "default" and "long_mscale" in settings)


def _rotary_settings(config: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each kind of layer."""
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [held for held in (settings, *settings.values()) if isinstance(held, dict) and "rope_type" in held]
