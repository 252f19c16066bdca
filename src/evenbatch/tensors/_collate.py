"""Collate samples. Each is a dict whose values are sequences (lists, arrays or tensors) or single numbers."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from evenbatch._support.checks import one_of, whole

IGNORED = -100  # the label that `cross_entropy` passes over


class FlatRowMask:
    """Stands where a flat row's `attention_mask` would be, and raises if it is read.

    A prepared model takes it out. Any other model reads it, and would otherwise let the samples see each other.
    """

    def __init__(self, tokens: int) -> None:
        self._tokens = torch.tensor(tokens)  # a compiled model would be compiled again for each plain number

    def to(self, *_: Any, **__: Any) -> Self:
        return self

    def sum(self) -> Tensor:
        """Trainers count a batch's tokens with this."""
        return self._tokens

    def _refuse(*_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "This model was not prepared for the row that concat makes, so its samples would see each other. Call "
            "evenbatch.tensors.padding_free(model) and pass it the whole row, or collate with pad. If the model reads "
            "cu_seq_lens_q itself, delete the row's attention_mask."
        )

    __torch_function__ = classmethod(_refuse)
    __getitem__ = __eq__ = __ne__ = __rsub__ = __mul__ = __rmul__ = __invert__ = _refuse
    all = bool = dim = float = long = size = unsqueeze = view = _refuse
    ndim = shape = property(_refuse)
    __hash__ = object.__hash__


torch.serialization.add_safe_globals([FlatRowMask])  # so that `torch.load` reads a row that was saved


def pad(
    samples: Sequence[Mapping[str, Any]],
    *,
    values: Mapping[str, float] | None = None,
    multiple_of: int = 1,
    side: str = "right",
) -> dict[str, Tensor]:
    """Pad each field to its longest, and add an `attention_mask`. Single numbers are stacked.

    >>> pad([{"input_ids": [5, 6]}, {"input_ids": [7]}])["attention_mask"].tolist()
    [[1, 1], [1, 0]]

    Args:
        samples: The mask follows their `input_ids`, or else their first sequence that is not `labels`.
        values: What to pad a field with. By default −100 where its name ends in `labels`, and 0 for the others. A
            decoder's sequence classifier looks for its own padding token, so outside `attach` and `unpad` it needs
            `{"input_ids": model.config.pad_token_id}`.
        multiple_of: Round each padded length up to this.
        side: Where the padding goes. `"left"` is for generation.
    """
    left = one_of("side", side, ("right", "left")) == "left"
    columns, lead = _columns(samples)
    columns.setdefault("attention_mask", [torch.ones(len(row), dtype=torch.int64) for row in columns[lead]])
    fills = {name: _default_fill(name, rows[0]) for name, rows in columns.items()} | dict(values or {})
    batch = {}
    for name, rows in columns.items():
        if not rows[0].ndim:
            batch[name] = torch.stack(rows)
            continue
        length = -(-max(map(len, rows)) // multiple_of) * multiple_of
        batch[name] = rows[0].new_full((len(rows), length, *rows[0].shape[1:]), fills[name])
        for padded, row in zip(batch[name], rows, strict=True):
            padded[slice(length - len(row), None) if left else slice(len(row))] = row
    return batch


def concat(
    samples: Sequence[Mapping[str, Any]], length: int | None = None, *, causal: bool | None = None
) -> dict[str, Any]:
    """Join the samples into one row, for a model that `padding_free` has prepared. Single numbers are stacked.

    It adds `position_ids`, unless the samples have them, and the boundaries under the names that transformers uses.
    Its `attention_mask` is no tensor, but a guard that raises in a model that was not prepared.

    >>> row = concat([{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": [7, 8], "labels": [7, 8]}])
    >>> row["labels"].tolist(), row["cu_seq_lens_q"].tolist()
    ([[-100, 6, -100, 8]], [0, 2, 4])

    Args:
        samples: Each one's sequences are equally long.
        length: Fill the row up to this many tokens, so that every batch has the same shapes, as `torch.compile` needs.
            The filling attends to no sample and has the label −100. It begins at `used_length`.
        causal: Whether each label is predicted from the token before it. Each sample's first label then becomes −100,
            since the sample before would have to predict it. By default it is so if the labels are the `input_ids`
            themselves, wherever they are not −100. A tagger's or a masked language model's are not, and are all kept.
    """
    columns, lengths = unpadded_columns(samples)
    columns.setdefault("position_ids", [torch.arange(count) for count in lengths])
    bounds = [0, *accumulate(lengths)]
    used = bounds[-1]
    if length is not None and whole("length", length, least=1) < used:
        raise ValueError(f"The samples have {used:,} tokens, and length is {length:,}. Pass the plan's budget.")
    batch: dict[str, Any] = {}
    for name, rows in columns.items():
        if rows[0].ndim and length is not None:
            rows.append(rows[0].new_full((length - used, *rows[0].shape[1:]), _default_fill(name, rows[0])))
        batch[name] = torch.cat(rows)[None] if rows[0].ndim else torch.stack(rows)
    if "labels" in batch and batch["labels"].ndim > 1 and (_labels_are_inputs(batch) if causal is None else causal):
        batch["labels"][0, [start for start in bounds if start < used]] = IGNORED
    if length is not None:  # the filling is one more sample, and empty ones follow it
        bounds += [length] * max(1, length + 2 - len(bounds))
        batch["used_length"] = torch.tensor(used)
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.tensor(bounds, dtype=torch.int32)
    batch["max_length_q"] = batch["max_length_k"] = length or max(lengths)
    batch["attention_mask"] = FlatRowMask(used)
    return batch


def _default_fill(name: str, row: Tensor) -> int:
    return IGNORED if name.endswith("labels") and row.dtype != torch.bool else 0


def _labels_are_inputs(batch: Mapping[str, Tensor]) -> bool:
    labels, ids = batch["labels"], batch.get("input_ids")
    return ids is not None and ids.shape == labels.shape and bool(((labels == ids) | (labels == IGNORED)).all())


def unpadded_columns(samples: Sequence[Mapping[str, Any]]) -> tuple[dict[str, list[Tensor]], list[int]]:
    """Each field's tensors, but for a mask, and each sample's one length."""
    columns, lead = _columns(samples)
    lengths = [len(row) for row in columns[lead]]
    for number, mask in enumerate(columns.pop("attention_mask", [])):
        if not mask.all():
            raise ValueError(f"samples[{number}] is padded: its attention_mask has zeros. Tokenize with no padding.")
    for name, rows in columns.items():
        for number, row in enumerate(rows):
            if row.ndim and len(row) != lengths[number]:
                raise ValueError(
                    f"samples[{number}] has {len(row)} {name} for {lengths[number]} {lead}. In one flat row, a "
                    "sample's sequences must be equally long. Use pad for these."
                )
    return columns, lengths


def _columns(samples: Sequence[Mapping[str, Any]]) -> tuple[dict[str, list[Tensor]], str]:
    """Return each field's tensors, all of one type, and the name of the field that gives a sample its length."""
    if not len(samples):
        raise ValueError("samples is empty. Pass at least one.")
    for number, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise TypeError(f'samples[{number}] is a {type(sample).__name__}. Pass dicts, as in {{"input_ids": ids}}.')
        if sample.keys() != samples[0].keys():
            raise ValueError(f"samples[{number}] has {list(sample)}, not {list(samples[0])}. Give all the same fields.")
    columns = {name: _column(name, [sample[name] for sample in samples]) for name in samples[0]}
    sequences = [name for name, rows in columns.items() if rows[0].ndim]
    if not sequences:
        raise ValueError(f"None of the fields {list(columns)} is a sequence. Pass the samples, not their sizes.")
    return columns, min(sequences, key=lambda name: (name != "input_ids", name.endswith(("labels", "attention_mask"))))


def _column(name: str, values: list[Any]) -> list[Tensor]:
    rows = []
    for number, value in enumerate(values):
        try:
            rows.append(torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value))
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"samples[{number}][{name!r}] is not numbers. Remove that field first.") from None
        if (rows[-1].ndim, rows[-1].shape[1:]) != (rows[0].ndim, rows[0].shape[1:]):
            raise ValueError(
                f"samples[{number}][{name!r}] has shape {tuple(rows[-1].shape)}, and the first has "
                f"{tuple(rows[0].shape)}. Only the first axis may vary, so put the length there."
            )
    kinds = [row.dtype for row in rows if row.numel()]  # an empty list would pass for floats
    floats = [kind for kind in kinds if kind.is_floating_point]
    dtype = floats[0] if floats else torch.bool if set(kinds) == {torch.bool} else torch.int64
    return [row.to(dtype) for row in rows]
