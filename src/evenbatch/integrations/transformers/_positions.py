"""Refuse a sample that is longer than the model has positions for."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from evenbatch.tensors._internal import padding_position


def most_positions(model: Any) -> float:
    """Infinite for a model that states no limit, or that has only relative positions."""
    if not hasattr(getattr(model, "config", None), "get_text_config") or not hasattr(model, "base_model"):
        return math.inf
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit <= 0 or not getattr(config, "position_biased_input", True):
        return math.inf
    if (padding := padding_position(model)) is not None:
        return limit - padding - 1
    rotary = getattr(config, "rope_parameters", None) or {}
    settings = [entry for entry in (rotary, *rotary.values()) if isinstance(entry, Mapping) and entry.get("factor")]
    scaled = (entry["factor"] * entry.get("original_max_position_embeddings", limit) for entry in settings)
    return max([limit, *map(int, scaled)])


def check_positions(batch: Any, limit: float, sample: str = "A sample") -> None:
    if limit < math.inf and (tokens := _longest(batch)) > limit:
        raise ValueError(
            f"{sample} has {tokens:,} tokens, and the model has {limit:,} positions. Cut it shorter, or extend the "
            "model's context, with max_position_embeddings in its config."
        )


def _longest(batch: Any) -> int:
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor) or not ids.numel():
        return 0
    if isinstance(positions := batch.get("position_ids"), Tensor):
        return int(positions.max() - positions.min()) + 1
    if isinstance(mask := batch.get("attention_mask"), Tensor) and mask.shape == ids.shape:
        return int((mask != 0).sum(-1).max())
    return ids.shape[-1]
