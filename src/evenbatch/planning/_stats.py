"""Measure any batches, planned or not, from the true sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Floats, Ints
from evenbatch.planning._dimension import Dimension

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Stats:
    """How good a plan is. With sizes of shape (n, d), `fill`, `padding` and `unfairness` are tuples.

    Attributes:
        samples: Those in the plan, so without the dropped ones.
        steps: The optimiser updates.
        fill: The share of the budget that samples use: Σ sizes ÷ (batches × budget). None where there is no budget.
        padding: The share of the batches that is padding: 1 − Σ sizes ÷ Σ occupied.
        step_efficiency: The share of the ranks' time that goes to samples, and not to padding or waiting:
            Σ cost of the samples ÷ (ranks × Σ over turns of the costliest batch's cost).
        dropped: The samples that were left out for being over the budget.
        empty_slots: The batches with no sample.
        unfairness: The standard deviation of a step's mean size, as a multiple of that under a plain shuffle.
        keys_sent: With `context_parallel`, the tokens whose keys and values a rank must fetch, in one layer, for each
            token of the data. A batch's cost is then that of its pieces.
    """

    samples: int
    steps: int
    fill: float | tuple[float | None, ...] | None
    padding: float | tuple[float, ...]
    step_efficiency: float
    dropped: int
    empty_slots: int
    unfairness: float | tuple[float, ...] = 0.0
    keys_sent: float = 0.0


@dataclass(frozen=True, eq=False)
class Usage:
    """What each batch holds, occupies and costs."""

    size_sums: Floats  # (dimensions, batches) the sum of the sizes
    occupied: Floats  # (dimensions, batches)
    variance: Floats  # (dimensions,) of the sizes
    counts: Ints  # (batches,)
    useful: Floats  # (batches,) the cost of the samples
    batch_costs: Floats  # (batches,) the cost of the batch
    keys_fetched: int = 0  # by all batches, from other ranks

    def padding(self) -> tuple[float, ...]:
        totals = zip(self.size_sums.sum(axis=1).tolist(), self.occupied.sum(axis=1).tolist(), strict=True)
        return tuple(max(1 - total / occupied, 0.0) if occupied else 0.0 for total, occupied in totals)

    def turn_costs(self, ranks: int) -> Floats:
        return self.batch_costs.reshape(-1, ranks).max(axis=1)

    def step_efficiency(self, ranks: int) -> float:
        time = ranks * float(self.turn_costs(ranks).sum())
        return min(float(self.useful.sum()) / time, 1.0) if time else 1.0

    def unfairness(self, slots: int) -> tuple[float, ...]:
        counts = self.counts.reshape(-1, slots).sum(axis=1)
        means = self.size_sums.reshape(len(self.size_sums), len(counts), slots).sum(axis=2) / np.maximum(counts, 1)
        return tuple(map(unfairness_of, means, repeat(counts.sum()), self.variance))


def usage(table: NDArray[Any], dimensions: Sequence[Dimension], indices: Ints, offsets: Ints) -> Usage:
    """Linear in the samples, a chunk of them at a time."""
    batches = len(offsets) - 1
    size_sums, occupied = np.zeros((2, len(dimensions), batches))
    useful, batch_costs = np.zeros((2, batches))
    origin = table[indices[:1]].sum(axis=0, dtype=np.float64)  # squares about a real size lose no digits
    squares = np.zeros(len(dimensions))
    used = np.flatnonzero(np.diff(offsets))
    for chunk in np.array_split(used, min(len(indices) // _CHUNK + 1, len(used))) if len(used) else []:
        starts, counts = offsets[chunk] - offsets[chunk[0]], offsets[chunk + 1] - offsets[chunk]
        rows = table[indices[offsets[chunk[0]] : offsets[chunk[-1] + 1]]]
        for column, dimension in enumerate(dimensions):
            sizes = rows[:, column].astype(np.float64)
            size_sums[column, chunk] = np.add.reduceat(sizes, starts)
            squares[column] += np.square(sizes - origin[column]).sum()
            cost = np.add.reduceat(dimension.cost(sizes), starts)
            useful[chunk] += cost
            if dimension.padded:
                longest = np.maximum.reduceat(sizes, starts)
                occupied[column, chunk] = counts * dimension.rounded(longest)
                batch_costs[chunk] += counts * dimension.sample_cost(longest)
            else:
                occupied[column, chunk] = dimension.rounded(size_sums[column, chunk])
                batch_costs[chunk] += cost
    mean = size_sums.sum(axis=1) / max(len(indices), 1) - origin
    return Usage(
        size_sums, occupied, squares / max(len(indices), 1) - mean * mean, np.diff(offsets), useful, batch_costs
    )


def unfairness_of(means: Floats, samples: float, variance: float) -> float:
    """From each step's mean size, and the sizes' variance. A shuffle draws its steps without replacement."""
    if len(means) < 2 or variance <= 0:
        return 0.0
    return float(means.std() / np.sqrt(variance * (len(means) - 1) / samples))
