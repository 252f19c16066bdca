"""Bucket the samples by size, line the buckets up, and cut the line into batches.

Sizes within `jitter` of each other form a bucket, which is shuffled. The cut treats each sample as the largest of its
bucket, so with one dimension it is the same cut for every seed, and so is the number of batches.

With more dimensions the line snakes through strips of buckets, and packed dimensions stay in random order so that they
average out. The number of batches then depends a little on the draw. It is fixed as the most that a few draws with
fixed keys need, and an epoch draws again until it needs no more.
"""

import numpy as np

from evenbatch._support.kernels import kernel
from evenbatch._support.random import key_of
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import class_of, grouped, refill
from evenbatch.planning._size_classes import SizeClasses
from evenbatch.planning.padded._cut import Runs, cut_evenly

_FIXED_DRAWS = 3
_DRAWS = 8


class PaddedLayout:
    """`wanted` is the number of batches to plan for. `batches` makes that many, or any more up to one a sample."""

    def __init__(self, classes: SizeClasses, jitter: float, shuffle: bool) -> None:
        self._classes, self._shuffle = classes, shuffle
        self._sizes, self._costs = classes.sizes.copy(), classes.costs.copy()
        buckets = []
        for column in np.flatnonzero(classes.padded):
            negated, example, value = np.unique(-classes.sizes[:, column], return_index=True, return_inverse=True)
            number = _bucket_numbers(-negated, classes.limits[column], jitter if shuffle else 0.0)
            top = example[np.flatnonzero(np.diff(number, prepend=-1))]
            buckets.append(number[value])
            self._sizes[:, column] = classes.sizes[top[buckets[-1]], column]
            self._costs[:, column] = classes.costs[top[buckets[-1]], column]

        # A cell is one bucket of each padded dimension.
        self._cell_of = buckets[0]
        for more in buckets[1:]:
            self._cell_of = np.unique(self._cell_of * (more.max() + 1) + more, return_inverse=True)[1]
        self._examples = np.unique(self._cell_of, return_index=True)[1]
        self._cell_counts = np.bincount(self._cell_of, classes.counts).astype(np.int64)
        self._buckets = [number[self._examples] for number in buckets]
        self._mixed = bool(np.ptp(classes.sizes[:, ~classes.padded], axis=0).any())
        self._width = self._best_width()

        varies = self._mixed or self._width > 1
        keys = [key_of("fixed", draw) for draw in range(_FIXED_DRAWS if varies else 1)]
        needs = [(self._line(key)[0].cut()[0], key) for key in keys]
        self.wanted, self._fixed_key = max(needs) if shuffle else min(needs)

    def batches(self, count: int, key: int) -> tuple[Ints, Ints]:
        """Return the items and offsets of exactly `count` batches."""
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

    def _line(self, key: int) -> tuple[Runs, Ints, Ints | None]:
        """Return one draw's runs, each class's place among the cells, and the items if the runs depend on them."""
        order = self._snake(self._width, key)
        groups = np.argsort(order)[self._cell_of]
        if not self._mixed:
            return self._runs(self._examples[order], self._cell_counts[order]), groups, None
        items = grouped(self._classes, groups, key)
        return self._runs(class_of(items), np.ones(len(items), np.int64)), groups, items

    def _runs(self, rows: Ints, counts: Ints) -> Runs:
        return Runs(rows, counts, self._sizes, self._costs, self._classes.limits, self._classes.padded)

    def _snake(self, width: int, key: int) -> Ints:
        """Order the cells along strips `width` buckets wide, turning at each end. The key shifts the strips."""
        lane = np.zeros(len(self._examples), np.int64)
        for axis, number in enumerate(self._buckets):
            strip = number if axis == len(self._buckets) - 1 else (number + key_of(key, axis) % width) // width
            strip = np.where(lane % 2, strip.max() - strip, strip)
            lane = np.unique(lane * (strip.max() + 1) + strip, return_inverse=True)[1]
        return np.argsort(lane, kind="stable")

    def _best_width(self) -> int:
        """Try widths from one bucket, which groups by the first dimension, to all, which groups by the last."""
        widest = max((int(number.max()) for number in self._buckets[:-1]), default=0)
        if not widest:
            return 1

        def paid(width: int) -> float:
            order = self._snake(width, 0)
            return self._runs(self._examples[order], self._cell_counts[order]).cut()[1]

        return min((1 << power for power in range(widest.bit_length() + 3)), key=paid)


@kernel
def _bucket_numbers(sizes: Floats, limit: float, jitter: float) -> Ints:
    """Number the buckets of distinct sizes, which come from the largest down. Linear.

    A bucket also ends where a batch could hold markedly more of the next size: 100 and 101 are within 2% of each other,
    but under a budget of 200 only one of them comes in pairs.
    """
    numbers = np.zeros(len(sizes), np.int64)
    top = sizes[0]
    for place in range(1, len(sizes)):
        size = sizes[place]
        apart = size * (1 + jitter) < top or np.floor(limit / size) > np.floor(limit / top) * (1 + 3 * jitter)
        numbers[place] = numbers[place - 1] + apart
        if apart:
            top = size
    return numbers
