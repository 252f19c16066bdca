"""Measure a transformers dataset, count a batch's targets, and flatten a collator's output."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.types import Ints
from evenbatch.tensors import concat
from evenbatch.tensors._internal import IGNORED, setup_of
from evenbatch.training._internal import is_causal

_ROWS = 1 << 14  # read at a time
_OF_A_FLAT_ROW = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def lengths_in(dataset: Any) -> Ints:
    """A `datasets.Dataset` is read by column, unless a transform makes its samples."""
    if "input_ids" in getattr(dataset, "column_names", ()) and dataset.format["type"] != "custom":
        from pyarrow import compute

        tables = dataset.select_columns("input_ids").with_format("arrow").iter(_ROWS)
        return np.concatenate([np.zeros(0, np.int64), *(compute.list_value_length(table[0]) for table in tables)])
    lengths = np.zeros(len(dataset), np.int64)
    for index in range(len(lengths)):
        if not isinstance(sample := dataset[index], Mapping) or "input_ids" not in sample:
            raise ValueError(f"Sample {index} of the training set has no input_ids. Pass sizes=, with a size for each.")
        ids = sample["input_ids"]
        lengths[index] = ids.shape[-1] if hasattr(ids, "shape") else len(ids)
    return lengths


def targets_in(batch: Any, samples: int, model: Any) -> int:
    """What a model's mean loss divides by: the labels that count, or else the samples."""
    labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return samples
    shifted = labels.ndim > 1 and "shift_labels" not in batch and _shifts_labels(model)
    return int(((labels[..., 1:] if shifted else labels) != IGNORED).sum())


def _shifts_labels(model: Any) -> bool:
    """By its class, or for a class of the user's own by what `padding_free` found."""
    attends_back = getattr(setup_of(model), "causal", False)
    return is_causal(model) or (attends_back and model.get_output_embeddings() is not None)


class Flattened:
    """Run a collator, and join the real tokens of its rows into one row. Whatever it masked stays masked."""

    def __init__(self, collate: Any, model: Any) -> None:
        self._collate, self._causal = collate, _shifts_labels(model)

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        batch = {name: value for name, value in self._collate(samples).items() if name not in _OF_A_FLAT_ROW}
        ids, mask = batch.get("input_ids"), batch.pop("attention_mask", None)
        if not isinstance(ids, Tensor) or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
            raise ValueError('The collator must give rows of input_ids, with a mask like them. Pass layout="padded".')
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        lengths = real.sum(dim=1).tolist()
        if mask is None and len(ids) == 1 and "position_ids" in batch:  # it is flat already
            starts = (batch["position_ids"][0].diff() < 1).nonzero()[:, 0] + 1
            lengths = np.diff([0, *starts.tolist(), ids.shape[1]]).tolist()
        fields = {
            name: held for name, held in batch.items() if isinstance(held, Tensor) and held.shape[:2] == ids.shape
        }
        _check_only_padding_is_masked(real, fields.get("labels"))
        columns = (held[real].split(lengths) for held in fields.values())
        row = concat(
            [dict(zip(fields, sample, strict=True)) for sample in zip(*columns, strict=True)], causal=self._causal
        )
        del row["attention_mask"]  # the model is prepared
        return batch | row


def _check_only_padding_is_masked(real: Tensor, labels: Tensor | None) -> None:
    gaps = (real.int().diff(dim=1, prepend=real.new_zeros(len(real), 1, dtype=torch.int)) > 0).sum(dim=1) > 1
    if gaps.any() or (labels is not None and (labels[~real] != IGNORED).any()):
        raise ValueError(
            "The collator's attention_mask hides tokens that have labels or lie inside a sample, and packing would "
            'drop them. Mask only the padding and label it -100, or pass layout="padded".'
        )
