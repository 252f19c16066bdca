"""The batches that take the most memory, at every budget.

For each unit of size, a batch's memory has a part that falls as its samples lengthen (what each sample costs) and a
part that rises (attention). So the worst batch is at one end: that of the longest samples, or that of the most.
No batch repeats a sample, as a model that shares prefixes would compute it once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Floats


@dataclass(frozen=True)
class Ladder:
    """Ever larger batches, or *rungs*. `occupied` is the least budget that holds each."""

    occupied: Floats
    batch: Callable[[int], list[int]]

    def rung_within(self, budget: float) -> int:
        """The highest, or -1 if there is none."""
        return int(np.searchsorted(self.occupied, budget, side="right")) - 1


class WorstBatches:
    def __init__(self, sizes: Floats, is_padded: bool, max_samples: int | None, multiple_of: int) -> None:
        order = np.argsort(sizes, kind="stable")
        self._order = order[sizes[order] > 0]
        self._sizes = sizes[self._order]
        self._is_padded, self._multiple_of = is_padded, multiple_of
        self._counts = np.arange(1, min(len(self._order), max_samples or len(self._order)) + 1)

    def single(self) -> Ladder:
        """One sample of each size. The last rung is the first of `longest`."""
        places = np.flatnonzero(np.diff(self._rounded(self._sizes), append=np.inf))
        return Ladder(self._rounded(self._sizes[places]), lambda rung: [int(self._order[places[rung]])])

    def longest(self) -> Ladder:
        totals = np.cumsum(self._sizes[::-1][: len(self._counts)])
        occupied = self._occupied(self._counts, self._sizes[-1], totals)
        return Ladder(occupied, lambda rung: self._order[::-1][: rung + 1].tolist())

    def most(self) -> Ladder:
        """More and more of the shortest samples. From `max_samples` on, that many of ever longer ones."""
        stops = np.arange(1, len(self._sizes) + 1)
        starts = np.maximum(stops - len(self._counts), 0)
        totals = np.concatenate([[0], np.cumsum(self._sizes)])
        occupied = self._occupied(stops - starts, self._sizes, totals[stops] - totals[starts])
        return Ladder(np.maximum.accumulate(occupied), lambda rung: self._order[starts[rung] : stops[rung]].tolist())

    def _occupied(self, counts: NDArray[Any], longest: Floats, totals: Floats) -> Floats:
        return counts * self._rounded(longest) if self._is_padded else self._rounded(totals)

    def _rounded(self, sizes: Floats) -> Floats:
        return sizes if self._multiple_of == 1 else np.ceil(sizes / self._multiple_of) * self._multiple_of
