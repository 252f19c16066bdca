"""The masks of a flat row. None is ever made over the whole row: a span's is made when a layer asks for it."""

from typing import Any

from torch import Tensor
from transformers.masking_utils import sdpa_mask

from evenbatch.tensors._row import in_progress


class MaskPattern:
    """Stands in for a flat row's mask where that is more than causal: a window, chunks, or a model's own function.

    Attributes:
        is_custom: Whether only the model's own function can say what a token sees, as where an image attends both ways.
        ndim: With `shape`, it lets the pattern pass for a finished mask, which transformers hands back to `make_mask`.
    """

    ndim = 4

    def __init__(self, recipe: dict[str, Any]) -> None:
        self._recipe, self.is_custom = recipe, _is_custom(recipe)
        self._spans: dict[int, Tensor] = {}
        self.shape = (1, 1, recipe["q_length"], recipe["kv_length"])
        size = 0 if self.is_custom else recipe["local_size"]
        chunked = size == getattr(recipe["config"], "attention_chunk_size", None)
        self.window: int = 0 if chunked else size
        self.chunk: int = size if chunked else 0

    def of_span(self, start: int, length: int) -> Tensor:
        """Windows and chunks count from the span's start. A function of the model's own reads the row's tokens."""
        if start not in self._spans:
            offset = start if self.is_custom else 0
            place = {"q_length": length, "kv_length": length, "q_offset": offset, "kv_offset": offset}
            in_full = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            self._spans[start] = sdpa_mask(**self._recipe | place | in_full)
        return self._spans[start]


def make_mask(**recipe: Any) -> Tensor | MaskPattern | None:
    if in_progress.row is None:
        return sdpa_mask(**recipe)
    if isinstance(recipe.get("attention_mask"), MaskPattern):
        return recipe["attention_mask"]
    return MaskPattern(recipe) if recipe.get("local_size") or _is_custom(recipe) else None


def _is_custom(recipe: dict[str, Any]) -> bool:
    """transformers lets a backend skip the mask unless a model has laid a function over it."""
    may_skip = recipe.get("allow_is_causal_skip") or recipe.get("allow_is_bidirectional_skip")
    return bool(recipe.get("use_vmap")) or not may_skip
