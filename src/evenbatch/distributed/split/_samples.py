"""Read a call's samples, from a flat row or from padded ones, and give each token its target before any is split."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.types import Flags, Ints
from evenbatch.tensors._internal import IGNORED, check_quirks, model_positions, to_host

_TENSORS = (
    *("input_ids", "position_ids", "attention_mask", "cu_seq_lens_q", "used_length"),
    *("labels", "shift_labels", "scored_targets", "scored_places"),
)
_UNUSED = ("flat_row", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "num_items_in_batch", "scored_sum")
_ON_WHOLE_SAMPLES = ("output_hidden_states", "output_attentions", "logits_to_keep")


class Samples(NamedTuple):
    """On the host."""

    tokens: Ints  # a row (id, position, target) for each token of the samples, end to end
    lengths: Ints
    cells: Ints  # each token's place in the call's flattened `input_ids`

    def digest(self, sample: int) -> bytes:
        start = int(self.lengths[:sample].sum())
        return hashlib.blake2b(self.tokens[start : start + self.lengths[sample]].tobytes(), digest_size=16).digest()


def has_targets(inputs: Mapping[str, Any]) -> bool:
    return any(inputs.get(name) is not None for name in ("labels", "shift_labels", "scored_targets"))


def options_in(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that are not about the samples, and so hold for any row."""
    return {name: value for name, value in inputs.items() if name not in _TENSORS and name not in _UNUSED}


def samples_in(model: Any, inputs: Mapping[str, Any]) -> Samples:
    _check_can_split(inputs)
    check_quirks(model)  # an adapter may have been added since the model was prepared
    given = to_host({name: inputs[name] for name in _TENSORS if isinstance(inputs.get(name), Tensor)})
    shape = given["input_ids"].shape
    for name in ("position_ids", "attention_mask", "labels", "shift_labels"):
        if name in given and given[name].shape not in (shape, (1, shape[1])):
            raise ValueError(f"{name} has shape {tuple(given[name].shape)}. Give it that of input_ids, {tuple(shape)}")
    if "flat_row" in inputs:
        given["cu_seq_lens_q"] = inputs["flat_row"].bounds.queries
    cells, is_first = _real_cells(given)
    starts = np.flatnonzero(is_first)
    lengths = np.diff(np.append(starts, len(cells)))

    ids = given["input_ids"].flatten()[cells]
    depths = torch.from_numpy(np.arange(len(cells)) - np.repeat(starts, lengths))
    positions = given["position_ids"].expand(shape).flatten()[cells] if "position_ids" in given else depths
    if "flat_row" not in inputs:  # whose positions are the model's own already
        positions = model_positions(model, ids[None], positions[None])[0]
    return Samples(np.column_stack([ids.numpy(), positions.numpy(), _targets(given, cells, is_first)]), lengths, cells)


def _check_can_split(inputs: Mapping[str, Any]) -> None:
    for name, value in options_in(inputs).items():
        if not isinstance(value, str | float | int | None):
            raise ValueError(
                f"it has {name}, and only a sample of text can be split. Pass only input_ids and labels, or train "
                "without context_parallel"
            )
        if name in _ON_WHOLE_SAMPLES and value:
            raise ValueError(
                f"it sets {name}, which a split sample cannot give. Call the model without labels for that"
            )
    if getattr(inputs.get("input_ids"), "ndim", None) != 2 or not inputs["input_ids"].numel():
        raise ValueError("it has no rows of input_ids. Collate with evenbatch.tensors.concat")


def _real_cells(given: Mapping[str, Tensor]) -> tuple[Ints, Flags]:
    """The places that are no padding, and whether a sample begins at each."""
    rows, width = given["input_ids"].shape
    if "cu_seq_lens_q" in given:
        cells = np.arange(int(given.get("used_length", width)))
        return cells, np.isin(cells, given["cu_seq_lens_q"].numpy())
    mask = given.get("attention_mask")
    cells = np.arange(rows * width) if mask is None else np.flatnonzero(mask.expand(rows, width).numpy())
    is_first = np.diff(cells // width, prepend=-1) > 0
    if mask is None and "position_ids" in given:  # as transformers does, take a jump for a new sample
        is_first[1:] |= np.diff(given["position_ids"].expand(rows, width).flatten().numpy()) != 1
    return cells, is_first


def _targets(given: Mapping[str, Tensor], cells: Ints, is_first: Flags) -> Ints:
    if "scored_places" in given:
        dense = np.full(given["input_ids"].numel(), IGNORED)
        dense[given["scored_places"].numpy()] = given["scored_targets"].numpy()
        return dense[cells]
    if (shifted := given.get("scored_targets", given.get("shift_labels"))) is not None:
        return shifted.flatten().numpy()[cells]
    labels = np.where(is_first, IGNORED, given["labels"].flatten().numpy()[cells])
    return np.roll(labels, -1)
