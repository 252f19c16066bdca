"""Join the rows that a collator gives into one flat row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch.tensors import concat, pad
from evenbatch.tensors._internal import IGNORED, ROW_KEYWORDS, is_per_token, without_blank_tiles


@dataclass(frozen=True)
class Flattened:
    """Run a collator, and join the real tokens of its rows into one row. Whatever it masked stays masked."""

    collate: Callable[[list[Any]], Any]
    causal: bool
    multiple_of: int = 1

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        return self.flatten(self.collate(samples))

    def flatten(self, collated: Mapping[str, Any]) -> dict[str, Any]:
        samples, other_fields = _samples_in(collated)
        tokens = sum(len(sample["input_ids"]) for sample in samples)
        rounded = -(-tokens // self.multiple_of) * self.multiple_of
        row = concat(samples, rounded if self.multiple_of > 1 else None, causal=self.causal)
        del row["attention_mask"]  # the model is prepared
        return without_blank_tiles(other_fields) | row

    def in_rows(self, collated: Mapping[str, Any]) -> dict[str, Any] | None:
        """The same samples with a row each, padded on the right. None if the collator itself gives a flat row."""
        samples, other_fields = _samples_in(collated)
        if len(samples) != len(collated["input_ids"]):
            return None
        rows = pad(samples)
        if self.causal and "labels" in rows:  # as in the flat row. The trainer counts GPT-2's among the targets
            rows["labels"][:, 0] = IGNORED
        return other_fields | rows


def _samples_in(collated: Mapping[str, Any]) -> tuple[list[dict[str, Tensor]], dict[str, Any]]:
    """Each sample's fields with no padding, and the batch's fields that have no entry for each token."""
    batch = {name: value for name, value in collated.items() if name not in ROW_KEYWORDS}
    ids, mask = batch.get("input_ids"), batch.pop("attention_mask", None)
    mask = mask if isinstance(mask, Tensor) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
        raise ValueError('The collator must give rows of input_ids, with a mask like them. Pass layout="padded".')
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    lengths = real.sum(dim=1).tolist()
    if mask is None and len(ids) == 1 and "position_ids" in batch:  # it is flat already
        starts = (batch["position_ids"][0].diff() < 1).nonzero()[:, 0] + 1
        lengths = np.diff([0, *starts.tolist(), ids.shape[1]]).tolist()
    by_token = [name for name, value in batch.items() if is_per_token(name, value, ids.shape)]
    _check_only_padding_is_masked(real, batch["labels"] if "labels" in by_token else None)
    columns = [batch.pop(name)[real].split(lengths) for name in by_token]
    return [dict(zip(by_token, sample, strict=True)) for sample in zip(*columns, strict=True)], batch


def _check_only_padding_is_masked(real: Tensor, labels: Tensor | None) -> None:
    gaps = (real.int().diff(dim=1, prepend=real.new_zeros(len(real), 1, dtype=torch.int)) > 0).sum(dim=1) > 1
    if gaps.any() or (labels is not None and (labels[~real] != IGNORED).any()):
        raise ValueError(
            "The collator's attention_mask hides tokens that have labels or lie inside a sample, and packing would "
            'drop them. Mask only the padding and label it -100, or pass layout="padded".'
        )
