"""The batches that take the most memory, at every budget.

For each unit of size, a batch's memory has a part that falls as its samples lengthen (what each sample costs) and a
part that rises (attention). So the worst batch is at one end: that of the longest samples, or that of the most.
Images and audio take more than their tokens say, so there the batch with the most of them is a third.
No batch repeats a sample, as a model that shares prefixes would compute it once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Floats, Ints

_WIDTHS = 17  # tried for the batch with the most media


@dataclass(frozen=True)
class Ladder:
    """Ever larger batches, or *rungs*. `occupied` is the least budget that holds each."""

    occupied: Floats
    batch: Callable[[int], list[int]]

    def rung_within(self, budget: float) -> int:
        """The highest, or -1 if there is none."""
        return int(np.searchsorted(self.occupied, budget, side="right")) - 1


class WorstBatches:
    def __init__(
        self, sizes: Floats, is_padded: bool, max_samples: int | None, multiple_of: int, media: Floats | None = None
    ) -> None:
        order = np.argsort(sizes, kind="stable")
        self._order = order[sizes[order] > 0]
        self._sizes = sizes[self._order]
        self._media = np.zeros(len(self._order)) if media is None else media[self._order]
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

    def most_media(self, budget: float) -> Ladder | None:
        """It leads to the batch that has the most media within this budget. None if no such batch has any."""
        if not self._media.any():
            return None
        places = max(self._orders_by_media(), key=lambda order: self._media_within(order, budget))
        if not self._media_within(places, budget):
            return None
        return Ladder(self._occupied_by(places), lambda rung: self._order[places[: rung + 1]].tolist())

    def _orders_by_media(self) -> Iterator[Ints]:
        """By the media's share of a sample, and by their amount among the samples up to each of some sizes."""
        longest_first = np.arange(len(self._sizes))[::-1]
        by_share = longest_first[np.argsort(-(self._media / self._sizes)[longest_first], kind="stable")]
        yield by_share[: len(self._counts)]
        by_amount = np.argsort(-self._media, kind="stable")
        widths = np.quantile(self._sizes[self._media > 0], np.linspace(0, 1, _WIDTHS), method="higher")
        for width in np.unique([*widths, self._sizes[by_share[0]]]):
            yield by_amount[self._sizes[by_amount] <= width][: len(self._counts)]

    def _media_within(self, places: Ints, budget: float) -> float:
        return float(self._media[places][self._occupied_by(places) <= budget].sum())

    def _occupied_by(self, places: Ints) -> Floats:
        """By the first of these samples, by the first two, and so on."""
        sizes = self._sizes[places]
        return self._occupied(self._counts[: len(places)], np.maximum.accumulate(sizes), np.cumsum(sizes))

    def _occupied(self, counts: NDArray[Any], longest: Floats, totals: Floats) -> Floats:
        return counts * self._rounded(longest) if self._is_padded else self._rounded(totals)

    def _rounded(self, sizes: Floats) -> Floats:
        return sizes if self._multiple_of == 1 else np.ceil(sizes / self._multiple_of) * self._multiple_of
