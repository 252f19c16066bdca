"""Measure a trainer's samples by what they will occupy in a batch, and group them by source."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset
from transformers.utils.logging import tqdm

from evenbatch._support.private_datasets import is_arrow, stored_rows
from evenbatch._support.types import Ints
from evenbatch.integrations._size_check import INPUTS
from evenbatch.sampler._internal import size_of

_BLOCK = 1024  # samples between two updates of the progress bar


@dataclass(frozen=True)
class Measure:
    """A sample's size for one model: its input's, and for an encoder-decoder also its labels'.

    Attributes:
        inputs: The fields that may hold the input. The first that a sample has is measured.
        with_labels: Whether the labels are a second dimension.
        mel_bins: The number of an audio model's features, which some models put before the frames.
        of_record: Measures a sample with no `input_ids`, where the collator makes them.
    """

    inputs: tuple[str, ...] = INPUTS
    with_labels: bool = False
    mel_bins: int | None = None
    of_record: Callable[[Any], int] | None = None

    @classmethod
    def of(cls, model: Any) -> "Measure":
        config, main = getattr(model, "config", None), getattr(model, "main_input_name", None)
        decodes = bool(getattr(config, "is_encoder_decoder", False)) and model.can_generate()
        inputs = tuple(sorted(INPUTS, key=lambda name: name != main))
        return cls(inputs, decodes, getattr(config, "num_mel_bins", None))

    def __call__(self, sample: Any) -> int | tuple[int, int]:
        if not isinstance(sample, Mapping):
            sample = {"input_ids": sample}
        if self.of_record is not None and "input_ids" not in sample:
            return self.of_record(sample)
        if (name := self.input_among(sample)) is None:
            raise ValueError(
                f"The sample has none of {', '.join(INPUTS)}. Pass sizes=, a function that gives a sample's size."
            )
        size = size_of(sample[name]) if name == "input_ids" else int(self._frames(*_rows_and_width(sample[name])))
        return (size, size_of(sample.get("labels", ()))) if self.with_labels else size

    def input_among(self, names: Iterable[str]) -> str | None:
        return next((name for name in self.inputs if name in names), None)

    def by_column(self, dataset: Any) -> Ints | None:
        """From the offsets of a `datasets.Dataset`'s lists, with no sample read. None for any other dataset."""
        name = self.input_among(dataset.column_names) if is_arrow(dataset) else None
        if name is None or (self.with_labels and "labels" not in dataset.column_names):
            return None
        columns = []
        for field in (name, "labels") if self.with_labels else (name,):
            if (shapes := _list_shapes(dataset.data.column(field))) is None:
                return None
            rows, width = shapes
            columns.append(rows * width if field in ("input_ids", "labels") else self._frames(rows, width))
        sizes = np.stack(columns, axis=1) if self.with_labels else columns[0]
        return sizes[stored_rows(dataset)]

    def _frames(self, rows: Any, width: Any) -> Any:
        """A waveform is one row. Features are (frames, features), or Whisper's (mel bins, frames)."""
        return np.where((rows == 1) | (rows == self.mel_bins), width, rows)


def measured(dataset: Any, size: Callable[[Any], Any], show_progress: bool) -> NDArray[Any]:
    if isinstance(size, Measure) and (sizes := size.by_column(dataset)) is not None:
        return sizes
    blocks = []
    with tqdm(total=len(dataset), desc="Measuring samples", disable=not show_progress, delay=1) as progress:
        for start in range(0, len(dataset), _BLOCK):
            indices = range(start, min(start + _BLOCK, len(dataset)))
            blocks.append(np.array([_size_at(dataset, index, size) for index in indices]))
            progress.update(len(indices))
    return np.concatenate(blocks) if blocks else np.zeros(0, np.int64)


def _size_at(dataset: Any, index: int, size: Callable[[Any], Any]) -> Any:
    try:
        return size(dataset[index])
    except Exception as error:
        error.add_note(f"This came from measuring sample {index:,} of the training set.")
        raise


def source_indices(dataset: Any, column: str, show_progress: bool) -> dict[str, Ints]:
    """Each source's samples, with the sources in the order in which they first appear."""
    if is_arrow(dataset):
        if column not in dataset.column_names:
            raise ValueError(f"sources is {column!r}, but the columns are {dataset.column_names}. Pass one of those.")
        encoded = dataset.data.column(column).combine_chunks().dictionary_encode(null_encoding="encode")
        codes, names = encoded.indices.to_numpy()[stored_rows(dataset)], encoded.dictionary.to_pylist()
        if class_names := getattr(dataset.features[column], "names", None):
            names = [None if name is None else class_names[name] for name in names]
    else:
        numbers: dict[Any, int] = {}

        def code_of(sample: Any) -> int:
            if not isinstance(sample, Mapping) or column not in sample:
                raise ValueError(f"sources is {column!r}, but the sample has no such field. Give each its source.")
            return numbers.setdefault(None if sample[column] is None else str(sample[column]), len(numbers))

        codes, names = measured(dataset, code_of, show_progress), list(numbers)
    order = np.argsort(codes, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(order) else []
    for group in groups:
        if names[codes[group[0]]] is None:
            raise ValueError(f"Sample {group[0]:,} has no value for {column!r}. Give each sample its source.")
    return {str(names[codes[group[0]]]): group for group in sorted(groups, key=lambda group: group[0])}


def end_to_end(dataset: Any, indices: Mapping[str, Ints]) -> Any:
    """The dataset with its sources one after another, as a mixture indexes them."""
    order = np.concatenate(list(indices.values()))
    return dataset if (np.diff(order) > 0).all() else _Reordered(dataset, order)  # type: ignore[arg-type]


class _Reordered(Subset[Any]):
    """Gives the dataset plain integers, and keeps no list of them."""

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[int(self.indices[index])]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in indices]


def _rows_and_width(value: Any) -> tuple[int, int]:
    if hasattr(value, "shape"):
        rows, width = (1, *value.shape)[-2:]
        return rows, width
    if not len(value) or np.ndim(value[0]) == 0:
        return 1, len(value)
    return _rows_and_width(value[0]) if len(value) == 1 else (len(value), len(value[0]))


def _list_shapes(column: Any) -> tuple[Ints, Ints] | None:
    """Each entry's rows and its longest row, for lists of numbers or of such lists. A flat list is one row."""
    from pyarrow import compute, types

    depth, kind = 0, column.type
    while types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        depth, kind = depth + 1, kind.value_type
    if depth not in (1, 2) or column.null_count:
        return None
    lengths = compute.list_value_length(column).to_numpy().astype(np.int64)
    if depth == 1:
        return np.ones_like(lengths), lengths
    inner = compute.list_value_length(compute.list_flatten(column)).fill_null(0).to_numpy()
    longest = np.zeros_like(lengths)
    np.maximum.at(longest, np.repeat(np.arange(len(lengths)), lengths), inner)
    return lengths, longest
