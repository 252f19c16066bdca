"""Put the samples in bands of size, line the bands up, and cut the line into batches.

Sizes within `jitter` of each other form a band, which is shuffled. The cut treats each sample as the largest of its
band, so with one dimension it is the same cut for every seed, and so is the number of batches.

With more dimensions the line snakes through strips of bands, and packed dimensions stay in random order so that they
average out. The number of batches then depends a little on the draw. It is fixed as the most that a few draws with
fixed keys need, and an epoch draws again until it needs no more.
"""

from functools import cache

import numpy as np

from evenbatch._support.random import key_of
from evenbatch._support.types import Ints
from evenbatch.planning._items import class_of, grouped, refill
from evenbatch.planning._size_classes import SizeClasses
from evenbatch.planning._sorting import numbered, order_of
from evenbatch.planning.padded._bands import cells_of
from evenbatch.planning.padded._cut import Runs, cut_evenly, lowest_cap

_FIXED_DRAWS = 3
_DRAWS = 8


class PaddedLayout:
    """`wanted` is the number of batches to plan for. `batches` makes that many, or any more up to one a sample."""

    def __init__(self, classes: SizeClasses, jitter: float, shuffle: bool) -> None:
        self._classes, self._shuffle, self._jitter = classes, shuffle, jitter if shuffle else 0.0
        self._cells = cells_of(classes, self._jitter)
        self._mixed = classes.packed_sizes_vary
        self._width = self._best_width()

        varies = self._mixed or self._width > 1
        keys = [key_of("fixed", draw) for draw in range(_FIXED_DRAWS if varies else 1)]
        needs = [(self._line(key)[0].cut()[0], key) for key in keys]
        self.wanted, self._fixed_key = max(needs) if shuffle else min(needs)

    def batches(self, count: int, key: int) -> tuple[Ints, Ints]:
        """Return the items and offsets of exactly `count` batches."""
        if self._jitter and len(self._cells.bands) == 1 and not self._mixed:
            self._align_bands(count)
        keys = [key_of(key, draw) for draw in range(_DRAWS if self._shuffle else 0)]
        for line_key in [*keys, self._fixed_key]:
            runs, groups, items = self._line(line_key)
            if runs.cut()[0] <= count:
                break
        if items is None:
            items = grouped(self._classes, groups, key if self._shuffle else None)
        elif self._shuffle and line_key == self._fixed_key:
            refill(items, self._classes, key)
        return items, cut_evenly(runs, count)

    def _align_bands(self, count: int) -> None:
        """End the bands where a batch under the cut's cap holds one sample more, so that they cost it no sample."""
        cells, cap = self._cells, lowest_cap(self._line(0)[0], count)[1]
        self._cells = cells_of(self._classes, self._jitter, cap / (1 + min(self._jitter, 0.1) / 2))  # they allow less
        if self._line(0)[0].cut(cap)[0] > count:
            self._cells = cells

    def _line(self, key: int) -> tuple[Runs, Ints, Ints | None]:
        """Return one draw's runs, each class's place among the cells, and the items if the runs depend on them."""
        order = self._snake(self._width, key)
        groups = order_of(order)[self._cells.of_class]
        if not self._mixed:
            return self._runs(self._cells.examples[order], self._cells.counts[order]), groups, None
        items = grouped(self._classes, groups, key)
        return self._runs(class_of(items), np.ones(len(items), np.int64)), groups, items

    def _runs(self, rows: Ints, counts: Ints) -> Runs:
        classes, cells = self._classes, self._cells
        return Runs(rows, counts, cells.sizes, cells.costs, classes.limits, classes.padded, classes.buckets)

    def _snake(self, width: int, key: int) -> Ints:
        """Order the cells along strips `width` bands wide, turning at each end. The key shifts the strips."""
        lane = self._classes.buckets[self._cells.examples]
        for axis, number in enumerate(self._cells.bands):
            strip = number if axis == len(self._cells.bands) - 1 else (number + key_of(key, axis) % width) // width
            strip = np.where(lane % 2, strip.max() - strip, strip)
            lane = lane * (strip.max() + 1) + strip
            if axis < len(self._cells.bands) - 1:
                lane = numbered(lane)[0]
        return order_of(lane)

    def _best_width(self) -> int:
        """Try widths from one band, which groups by the first dimension, to all, which groups by the last."""
        widest = max((int(number.max()) for number in self._cells.bands[:-1]), default=0)
        if not widest:
            return 1

        @cache
        def total_cost(width: int) -> float:
            order = self._snake(width, 0)
            return self._runs(self._cells.examples[order], self._cells.counts[order]).cut()[1]

        coarse = min((1 << power for power in range(0, widest.bit_length() + 3, 2)), key=total_cost)
        return min((max(coarse // 2, 1), coarse, coarse * 2), key=total_cost)
