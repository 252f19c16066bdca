"""Measure any batches, planned or not, from the true sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Floats, Ints
from evenbatch.planning._dimension import Dimension

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Stats:
    """How well a plan uses its batches and its time. With sizes of shape (n, d), `fill` and `padding` are tuples."""

    samples: int  # in the plan, so without the dropped ones
    steps: int
    fill: float | tuple[float | None, ...] | None  # Σ sizes ÷ (batches × budget)
    padding: float | tuple[float, ...]  # 1 − Σ sizes ÷ Σ occupied
    step_efficiency: float  # Σ cost of the samples ÷ (slots × Σ over steps of the dearest batch's cost)
    dropped: int
    empty_slots: int


@dataclass(frozen=True, eq=False)
class Usage:
    """What each batch holds, occupies and costs."""

    held: Floats  # (dimensions, batches) the sum of the sizes
    occupied: Floats  # (dimensions, batches)
    useful: Floats  # (batches,) the cost of the samples
    paid: Floats  # (batches,) the cost of the batch

    def padding(self) -> tuple[float, ...]:
        totals = zip(self.held.sum(axis=1).tolist(), self.occupied.sum(axis=1).tolist(), strict=True)
        return tuple(max(1 - held / occupied, 0.0) if occupied else 0.0 for held, occupied in totals)

    def step_costs(self, slots: int) -> Floats:
        return self.paid.reshape(-1, slots).max(axis=1)

    def step_efficiency(self, slots: int) -> float:
        time = slots * float(self.step_costs(slots).sum())
        return min(float(self.useful.sum()) / time, 1.0) if time else 1.0


def usage(table: NDArray[Any], dimensions: Sequence[Dimension], indices: Ints, offsets: Ints) -> Usage:
    """Linear in the samples, a chunk of them at a time."""
    batches = len(offsets) - 1
    held, occupied = np.zeros((2, len(dimensions), batches))
    useful, paid = np.zeros((2, batches))
    used = np.flatnonzero(np.diff(offsets))
    for chunk in np.array_split(used, min(len(indices) // _CHUNK + 1, len(used))) if len(used) else []:
        starts, counts = offsets[chunk] - offsets[chunk[0]], offsets[chunk + 1] - offsets[chunk]
        rows = table[indices[offsets[chunk[0]] : offsets[chunk[-1] + 1]]]
        for column, dimension in enumerate(dimensions):
            sizes = rows[:, column].astype(np.float64)
            held[column, chunk] = np.add.reduceat(sizes, starts)
            cost = np.add.reduceat(dimension.cost(sizes), starts)
            useful[chunk] += cost
            if dimension.padded:
                longest = np.maximum.reduceat(sizes, starts)
                occupied[column, chunk] = counts * dimension.rounded(longest)
                paid[chunk] += counts * dimension.paid(longest)
            else:
                occupied[column, chunk] = dimension.rounded(held[column, chunk])
                paid[chunk] += cost
    return Usage(held, occupied, useful, paid)
