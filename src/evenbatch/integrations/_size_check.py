"""Compare what each batch really occupies with the sizes that it was planned from.

Sizes may be in any unit, such as seconds, so a batch that differs from them proves nothing by itself. At the first such
batch, some samples are collated one at a time. Their lengths show whether the sizes are in the same unit, and whether
they are in the dataset's order. A run whose batches match the plan never pays for that.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from evenbatch._support.keeping import keeping_random_state
from evenbatch._support.types import Budget, Floats, Ints
from evenbatch.integrations._targets import IGNORED

INPUTS = ("input_ids", "input_values", "input_features", "inputs_embeds")
_FAR_OFF = 1.5  # times the budget
_ADDED_TOKENS = 4  # to each sample, as a collator may add
_ALIKE = 1.25  # the ratio within which a length and a size agree
_PROBED, _SURVEYED = 128, 4096  # samples that are collated, and sizes that they are compared with


@dataclass(frozen=True)
class Extent:
    """One field of a batch: all its cells, those that are not padding, and each row's if those are known."""

    name: str
    cells: int
    real: int
    lengths: Ints | None


def extents_of(batch: Any) -> list[Extent]:
    """Of the batch's input, and then of its labels if they are sequences. Empty if it has no input that we know."""
    if isinstance(batch, tuple | list) and batch:
        batch = batch[0]
    if isinstance(batch, Tensor):
        batch = {"input": batch}
    if not isinstance(batch, Mapping):
        return []
    name = next((name for name in (*INPUTS, "input") if isinstance(batch.get(name), Tensor)), None)
    if name is None or not batch[name].ndim:
        return []
    extents = [_input_extent(name, batch)]
    if isinstance(labels := batch.get("labels"), Tensor) and labels.ndim == 2:
        lengths = (labels != IGNORED).sum(1).cpu().numpy()
        extents.append(Extent("labels", labels.numel(), int(lengths.sum()), lengths))
    return extents


def _input_extent(name: str, batch: Mapping[str, Any]) -> Extent:
    inputs, mask, bounds = batch[name], batch.get("attention_mask"), batch.get("cu_seq_lens_q")
    if isinstance(bounds, Tensor):
        real = int(batch.get("used_length", bounds[-1]))
        ends = bounds.cpu().numpy()
        lengths = np.diff(ends[ends <= real])
        return Extent(name, real, real, lengths[lengths > 0])
    if isinstance(mask, Tensor) and 1 < mask.ndim <= inputs.ndim and len(mask) == len(inputs):
        lengths = (mask != 0).flatten(1).sum(1).cpu().numpy()
        return Extent(name, mask.numel(), int(lengths.sum()), lengths)
    cells = inputs.numel() if name == "input_ids" else inputs.shape[:2].numel()
    return Extent(name, cells, cells, None)


def sizes_at(sizes: Any, indices: Sequence[int] | Ints) -> Floats:
    """Of shape (samples, dimensions). A mixture's dict of sizes is indexed with its sources laid end to end."""
    sources = list(sizes.values()) if isinstance(sizes, Mapping) else [sizes]
    starts = np.cumsum([0, *map(len, sources)])
    numbers = np.searchsorted(starts, indices, side="right") - 1
    rows = [sources[number][index - starts[number]] for number, index in zip(numbers, indices, strict=True)]
    return np.array(rows, np.float64).reshape(len(rows), -1)


class SizeCheck:
    """Raises for a batch that is far over the budget, and for sizes that are not in the dataset's order."""

    def __init__(self, collate: Callable[[list[Any]], Any], budget: Budget, layout: str | Sequence[str]) -> None:
        self._collate, self._budget, self._layout = collate, budget, layout
        self._same_unit: list[tuple[int, int]] | None = None  # pairs of a field and a dimension, once it has probed

    def check(self, batch: Any, indices: Sequence[int], dataset: Any, sizes: Any) -> None:
        """`batch` holds the samples at `indices`. `sizes` are the whole dataset's: an array, or a dict of arrays."""
        self._check(batch, indices, dataset, sizes, lambda index: f"Sample {index:,}")

    def check_streamed(self, batch: Any, samples: Sequence[Any], sizes: Sequence[Any]) -> None:
        """`batch` was collated from `samples`, which have `sizes`."""
        self._check(batch, range(len(samples)), samples, sizes, lambda _: "A sample of the stream")

    def _check(self, batch: Any, indices: Sequence[int], dataset: Any, sizes: Any, name: Callable[[int], str]) -> None:
        if self._same_unit == [] or not len(indices) or not (extents := extents_of(batch)):
            return
        planned = sizes_at(sizes, indices)
        if self._same_unit is None:
            fields = range(min(len(extents), planned.shape[1]))
            overflows = any(self._overflows(extents[field], planned, field) for field in fields)
            if not overflows and _matches(extents[0], planned[:, 0]):
                return
            self._same_unit = self._probe(dataset, sizes, name)
        for field, dimension in self._same_unit:
            if field < len(extents) and self._overflows(extents[field], planned, dimension):
                lengths = self._lengths_alone(dataset, indices)[:, field]
                worst = int((lengths - planned[:, dimension]).argmax())
                culprit = name(indices[worst]), planned[worst, dimension], lengths[worst]
                raise self._overflow_error(extents[field], planned, dimension, *culprit)

    def _is_padded(self, dimension: int) -> bool:
        return (self._layout if isinstance(self._layout, str) else self._layout[dimension]) == "padded"

    def _limit(self, planned: Floats, dimension: int) -> float:
        """The budget, or what the plan gave a batch that is over it, whose samples go alone or are split."""
        budget: Any = self._budget[dimension] if np.ndim(self._budget) else self._budget  # type: ignore[index, arg-type]
        given = planned[:, dimension].max() if self._is_padded(dimension) else planned[:, dimension].sum()
        return np.inf if budget is None else max(float(budget), given)

    def _occupied(self, extent: Extent, dimension: int) -> int:
        return extent.cells if self._is_padded(dimension) else extent.real

    def _overflows(self, extent: Extent, planned: Floats, dimension: int) -> bool:
        allowed = _FAR_OFF * self._limit(planned, dimension) + _ADDED_TOKENS * len(planned)
        return self._occupied(extent, dimension) > allowed

    def _overflow_error(
        self, extent: Extent, planned: Floats, dimension: int, sample: str, size: float, length: float
    ) -> ValueError:
        overflow = (
            f"holds {self._occupied(extent, dimension):,} {extent.name} under a budget of "
            f"{self._limit(planned, dimension):,.15g}"
        )
        if length > size + _ADDED_TOKENS:
            return ValueError(
                f"{sample} has {length:,.15g} {extent.name}, but its size is {size:,.15g}, so its batch {overflow}. "
                "Give each sample its own size, in the dataset's order."
            )
        return ValueError(
            f"{sample} is in a batch that {overflow}, since the collator pads beyond the longest sample. Have it pad "
            "to the longest only, or pass the length that it rounds up to as multiple_of."
        )

    def _probe(self, dataset: Any, sizes: Any, name: Callable[[int], str]) -> list[tuple[int, int]]:
        indices = spread(len(dataset), _PROBED)
        try:
            lengths = self._lengths_alone(dataset, indices)
        except Exception:  # a collator may need several samples, and then the unit cannot be told
            return []
        planned, surveyed = sizes_at(sizes, indices), sizes_at(sizes, spread(len(dataset), _SURVEYED))
        dimensions = range(planned.shape[1])
        same_unit = [
            (field, dimension)
            for field in range(min(lengths.shape[1], planned.shape[1]))
            for dimension in dimensions
            if _agree(lengths[:, field], planned[:, dimension]).mean() >= 0.5
        ]
        if not same_unit and not any(_correlated(lengths[:, 0], column) for column in planned.T):
            for dimension in dimensions:
                if _same_distribution(lengths[:, 0], surveyed[:, dimension]):
                    worst = int(np.abs(lengths[:, 0] - planned[:, dimension]).argmax())
                    raise ValueError(
                        f"{name(indices[worst])} has a length of {lengths[worst, 0]:,.15g}, but its size is "
                        f"{planned[worst, dimension]:,.15g}, and most others differ too. The sizes are not in the "
                        "dataset's order. List them in that order, and a mixture's sources as they lie in the dataset."
                    )
        return same_unit

    def _lengths_alone(self, dataset: Any, indices: Sequence[int]) -> Floats:
        """Of shape (samples, fields). A collator may change the samples that it is given."""
        with keeping_random_state():
            batches = (self._collate([copy.copy(dataset[index])]) for index in indices)
            return np.array([[extent.real for extent in extents_of(batch)] for batch in batches], np.float64)


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`, in order. The golden ratio covers the range, and no period in the data."""
    if count <= most:
        return list(range(count))
    return np.unique((np.arange(most) * (5**0.5 - 1) / 2 % 1 * count).astype(np.int64)).tolist()


def _agree(lengths: Any, sizes: Any) -> Any:
    return np.maximum(lengths, sizes) <= _ALIKE * np.minimum(lengths, sizes) + 2


def _matches(extent: Extent, sizes: Floats) -> bool:
    """A collator may sort its rows. With no mask, the rows may be padded or flat."""
    if extent.lengths is not None and len(extent.lengths) == len(sizes):
        return bool(_agree(np.sort(extent.lengths), np.sort(sizes)).all())
    return bool(_agree(extent.real, sizes.sum()) or _agree(extent.real, len(sizes) * sizes.max()))


def _correlated(lengths: Floats, sizes: Floats) -> bool:
    first, second = (np.log1p(values) - np.log1p(values).mean() for values in (lengths, sizes))
    return bool(first @ second > 0.5 * np.linalg.norm(first) * np.linalg.norm(second))


def _same_distribution(lengths: Floats, sizes: Floats) -> bool:
    first, second = np.log1p(lengths), np.log1p(sizes)
    same_spread = max(first.std(), second.std()) < 1.5 * min(first.std(), second.std())
    return bool(same_spread and abs(first.mean() - second.mean()) < 0.05 + 0.3 * second.std())
