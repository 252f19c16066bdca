"""Sort samples into size classes: samples of one size, which a plan may exchange freely.

Millions of samples usually come in a few hundred classes, so most decisions are made on a table that stays in cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.kernels import each, in_place_kernel, spans
from evenbatch._support.types import Codes, Flags, Floats, Ints
from evenbatch.planning._dimension import Dimension
from evenbatch.planning._sorting import ascending, numbered, order_of

_SORT_UP_TO = 1 << 18  # more samples than this are counted in a histogram, not sorted
_CELLS = 24 << 16  # 65,536 in each of the 24 octaves below the largest size
_CHUNK = 1 << 16


@dataclass(frozen=True, eq=False)
class SizeClasses:
    """Classes are numbered from the costliest down. A cap on a batch's count is one more packed column, of ones."""

    codes: Codes  # (n,) each sample's class
    counts: Ints  # (classes,)
    sizes: Floats  # (classes, columns), on the grid where sums are exact
    costs: Floats  # (classes, columns), scaled by `unit`
    limits: Floats  # (columns,) infinite where there is no budget
    padded: Flags  # (columns,)
    buckets: Ints  # (classes,) A class lies in one bucket.
    unit: float  # the cost of the costliest class, which `costs` counts as 1

    @property
    def packed_sizes_vary(self) -> bool:
        """Whether two samples of one bucket can differ in a packed column."""
        packed = self.sizes[:, ~self.padded]
        example = np.empty(self.buckets.max() + 1, np.int64)
        example[self.buckets] = np.arange(len(packed))
        return bool((packed != packed[example[self.buckets]]).any())


def size_classes(
    table: NDArray[Any], dimensions: Sequence[Dimension], max_samples: int | None, buckets: Ints | None = None
) -> SizeClasses:
    """Linear in the samples for one dimension, and a sort for each further one."""
    codes, values, counts = _distinct(table[:, 0])
    columns = [values]
    for column in [*table.T[1:], *([] if buckets is None else [buckets.astype(np.uint32)])]:
        more_codes, more_values, _ = _distinct(column)
        pairs, firsts = numbered(codes.astype(np.int64) * len(more_values) + more_codes)
        columns = [*(known[codes[firsts]] for known in columns), more_values[more_codes[firsts]]]
        codes, counts = pairs.astype(np.int32), np.bincount(pairs)
    class_buckets = np.zeros(len(counts), np.int64) if buckets is None else columns.pop().astype(np.int64)

    gridded = [dimension.on_grid(column) for dimension, column in zip(dimensions, columns, strict=True)]
    sizes, limits = [column for column, _ in gridded], [limit for _, limit in gridded]
    costs = [dimension.sample_cost(column) for dimension, column in zip(dimensions, columns, strict=True)]
    padded = [dimension.padded for dimension in dimensions]
    if max_samples is not None:
        sizes.append(np.ones(len(counts)))
        limits.append(max_samples)
        costs.append(np.zeros(len(counts)))
        padded.append(False)

    total = np.add.reduce(costs)
    unit = float(total.max()) or 1.0
    scaled = np.column_stack(costs) / unit
    scaled[:, 0] += 1e-9  # nothing is free, so that samples of size zero are spread out too
    if len(dimensions) > 1:
        order = ascending(-total)
        codes = order_of(order).astype(np.int32)[codes]
    else:
        order = np.arange(len(counts))
    return SizeClasses(
        codes,
        counts[order],
        np.column_stack(sizes).take(order, axis=0),
        scaled.take(order, axis=0),
        np.array(limits, float),
        np.array(padded),
        class_buckets[order],
        unit,
    )


def _distinct(column: NDArray[Any]) -> tuple[Codes, Floats, Ints]:
    """Return each sample's code, and each code's size and count, from the largest size down."""
    if len(column) <= _SORT_UP_TO:
        if column.dtype.kind == "u" and (top := int(column.max())) < 8 * len(column):
            below = top - column.astype(np.int64)
            used = np.flatnonzero(counts := np.bincount(below))
            return (np.cumsum(counts > 0, dtype=np.int32) - 1)[below], (top - used).astype(np.float64), counts[used]
        negated, codes, counts = np.unique(-column.astype(np.float64), return_inverse=True, return_counts=True)
        return codes.astype(np.int32), -negated, counts

    cells = np.empty(len(column), np.int32)
    exact = column.dtype.kind == "u" and column.max() < _CELLS - 2
    wide, shift = (np.int64, 0) if exact else (np.float64, 36)
    top = int(column.max().astype(wide).view(np.int64))

    def tally(span: tuple[int, int]) -> tuple[Ints, Ints]:
        counts, largest = np.zeros(_CELLS, np.int64), np.zeros(_CELLS, np.int64)
        for start in range(*span, _CHUNK):
            chunk = slice(start, min(start + _CHUNK, span[1]))
            _tally(column[chunk].astype(wide).view(np.int64), top, shift, cells[chunk], counts, largest)
        used = np.flatnonzero(counts)
        return used, np.stack([counts[used], largest[used]])

    parts = spans(len(column), len(column))
    tallies = each(tally, parts)
    used = np.unique(np.concatenate([cells_used for cells_used, _ in tallies]))
    code_of = np.zeros(_CELLS, np.int32)
    code_of[used] = np.arange(len(used))
    counts, largest = np.zeros(len(used), np.int64), np.zeros(len(used), np.int64)
    for cells_used, (more, larger) in tallies:
        counts[code_of[cells_used]] += more
        np.maximum.at(largest, code_of[cells_used], larger)
    each(lambda span: _recode(cells[span[0] : span[1]], code_of), parts)
    return cells, largest.view(wide).astype(np.float64), counts


@in_place_kernel
def _tally(bits: Ints, top: int, shift: int, cells: Codes, counts: Ints, largest: Ints) -> None:
    """Give integers a cell by value, or floats by their leading 17 binary digits, and keep the largest of each. Linear.

    The bits of floats that are zero or more sort as the floats do. Zero has the last cell to itself.
    """
    for sample in range(len(bits)):
        cell = min((top >> shift) - (bits[sample] >> shift), len(counts) - 2) if bits[sample] else len(counts) - 1
        cells[sample] = cell
        counts[cell] += 1
        largest[cell] = max(largest[cell], bits[sample])


@in_place_kernel
def _recode(codes: Codes, code_of: Codes) -> None:
    for sample in range(len(codes)):
        codes[sample] = code_of[codes[sample]]
