"""Batches with at least one padded dimension: line up samples of like size, then cut the line.

Sizes within `jitter` of each other form a class, which is shuffled. The cut treats each sample as the largest of its
class, so with one dimension it is the same cut for every seed, and so is the number of batches.

With more dimensions the line snakes through strips of classes, and packed dimensions stay in random order so that they
average out. The number of batches then depends a little on the draw. It is fixed as the most that a few draws with
fixed keys need, and an epoch draws again until it needs no more.
"""

import numpy as np

from evenbatch._support.kernels import kernel
from evenbatch._support.random import key_of
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._cut import Runs, cut_evenly
from evenbatch.planning._kinds import Kinds
from evenbatch.planning._tickets import grouped, refill

_FIXED_DRAWS = 3
_DRAWS = 8


class Padded:
    """`wanted` is the number of batches to plan for. `batches` makes that many, or any more up to one a sample."""

    def __init__(self, kinds: Kinds, jitter: float, shuffle: bool) -> None:
        self._kinds, self._shuffle = kinds, shuffle
        self._sizes, self._costs = kinds.sizes.copy(), kinds.costs.copy()
        classes = []
        for column in np.flatnonzero(kinds.padded):
            negated, example, value = np.unique(-kinds.sizes[:, column], return_index=True, return_inverse=True)
            number = _classify(-negated, kinds.limits[column], jitter if shuffle else 0.0)
            top = example[np.flatnonzero(np.diff(number, prepend=-1))]
            classes.append(number[value])
            self._sizes[:, column] = kinds.sizes[top[classes[-1]], column]
            self._costs[:, column] = kinds.costs[top[classes[-1]], column]

        # A cell is one class of each padded dimension.
        self._cell_of = classes[0]
        for more in classes[1:]:
            self._cell_of = np.unique(self._cell_of * (more.max() + 1) + more, return_inverse=True)[1]
        self._examples = np.unique(self._cell_of, return_index=True)[1]
        self._cell_counts = np.bincount(self._cell_of, kinds.counts).astype(np.int64)
        self._classes = [number[self._examples] for number in classes]
        self._mixed = bool(np.ptp(kinds.sizes[:, ~kinds.padded], axis=0).any())
        self._width = self._best_width()

        varies = self._mixed or self._width > 1
        keys = [key_of("fixed", draw) for draw in range(_FIXED_DRAWS if varies else 1)]
        needs = [(self._line(key)[0].cut()[0], key) for key in keys]
        self.wanted, self._fixed_key = max(needs) if shuffle else min(needs)

    def batches(self, count: int, key: int) -> tuple[Ints, Ints]:
        """Return the tickets and offsets of exactly `count` batches."""
        keys = [key_of(key, draw) for draw in range(_DRAWS if self._shuffle else 0)]
        for line_key in [*keys, self._fixed_key]:
            runs, groups, tickets = self._line(line_key)
            if runs.cut()[0] <= count:
                break
        if tickets is None:
            tickets = grouped(self._kinds, groups, key if self._shuffle else None)
        elif self._shuffle and line_key == self._fixed_key:
            refill(tickets, self._kinds, key)
        return tickets, cut_evenly(runs, count)

    def _line(self, key: int) -> tuple[Runs, Ints, Ints | None]:
        """Return one draw's runs, each kind's place among the cells, and the tickets if the runs depend on them."""
        order = self._snake(self._width, key)
        groups = np.argsort(order)[self._cell_of]
        if not self._mixed:
            return self._runs(self._examples[order], self._cell_counts[order]), groups, None
        tickets = grouped(self._kinds, groups, key)
        return self._runs(tickets >> 32, np.ones(len(tickets), np.int64)), groups, tickets

    def _runs(self, rows: Ints, counts: Ints) -> Runs:
        return Runs(rows, counts, self._sizes, self._costs, self._kinds.limits, self._kinds.padded)

    def _snake(self, width: int, key: int) -> Ints:
        """Order the cells along strips `width` classes wide, turning at each end. The key shifts the strips."""
        lane = np.zeros(len(self._examples), np.int64)
        for axis, number in enumerate(self._classes):
            strip = number if axis == len(self._classes) - 1 else (number + key_of(key, axis) % width) // width
            strip = np.where(lane % 2, strip.max() - strip, strip)
            lane = np.unique(lane * (strip.max() + 1) + strip, return_inverse=True)[1]
        return np.argsort(lane, kind="stable")

    def _best_width(self) -> int:
        """Try widths from one class, which groups by the first dimension, to all, which groups by the last."""
        widest = max((int(number.max()) for number in self._classes[:-1]), default=0)
        if not widest:
            return 1

        def paid(width: int) -> float:
            order = self._snake(width, 0)
            return self._runs(self._examples[order], self._cell_counts[order]).cut()[1]

        return min((1 << power for power in range(widest.bit_length() + 3)), key=paid)


@kernel
def _classify(sizes: Floats, limit: float, jitter: float) -> Ints:
    """Number the classes of distinct sizes, which come from the largest down. Linear.

    A class also ends where a batch could hold markedly more of the next size: 100 and 101 are within 2% of each other,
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
