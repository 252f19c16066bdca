"""Bin packing by linear programming, for where bins hold so few samples that greedy choices go wrong.

This is Gilmore and Gomory's method. A pattern says how many samples of each size a bin holds. The simplex method finds
how often to use each pattern, and a knapsack problem proposes the next pattern to try. Sizes are first rounded up to a
few levels, so that the work stays within a fixed amount for each sample.

What it gains: 30,000 sizes from 300 to 370 take 10,229 rows of 1,000 with it, and 10,692 without. The simplex method is
written out because every rank must get the same plan. A solver such as HiGHS may stop at another optimal basis in
another release, and would be a dependency for one short kernel.
"""

from dataclasses import dataclass, replace

import numpy as np

from evenbatch._support.kernels import in_place_kernel
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import blank
from evenbatch.planning.packed._bin_packing import Bins

_WORK = 1200  # knapsack cells a sample
_CELLS = 2048  # that a bin is measured in, at the most
_LEVELS = 128
_PIVOTS = 4  # a level


@dataclass(frozen=True, eq=False)
class Patterns:
    """Bins that follow patterns, and then the `rest` of the samples, packed greedily."""

    patterns: Ints  # (patterns, levels)
    repeats: Ints  # (patterns,)
    counts: Ints  # of each size, in the patterns' bins
    rest: Bins

    @property
    def count(self) -> int:
        return int(self.repeats.sum()) + self.rest.count

    def expand(self) -> tuple[Ints, Ints]:
        """Return items that hold only a size's number, and the offsets of the bins."""
        numbers = np.arange(self.patterns.shape[1])
        uses = zip(self.patterns, self.repeats, strict=True)
        levels = np.concatenate([np.tile(np.repeat(numbers, pattern), times) for pattern, times in uses])
        items = np.empty(len(levels), np.int64)
        items[np.argsort(levels.astype(np.uint8), kind="stable")] = np.repeat(np.arange(len(self.counts)), self.counts)
        starts = np.append(0, np.cumsum(np.repeat(self.patterns.sum(axis=1), self.repeats)))
        more, offsets = self.rest.expand()
        return np.append(blank(items), more), np.append(starts[:-1], offsets + len(items))


def by_patterns(greedy: Bins) -> Patterns | None:
    """Pack the samples of `greedy` again, unless they are too few to be worth it."""
    sizes, counts, limit = greedy.sizes, greedy.counts, greedy.limit
    exact = np.ldexp(sizes, 48).astype(np.int64)  # limits are below 1, and sizes on a grid no finer than this
    cell = max(limit / _CELLS, float(np.ldexp(float(np.gcd.reduce(exact)), -48)))
    capacity = int(limit / cell)
    wanted = min(int((_WORK * counts.sum() / (_PIVOTS * capacity)) ** 0.5), _LEVELS, len(sizes))
    if wanted < min(len(sizes), 16):
        return None
    tops = np.arange(wanted) * len(sizes) // wanted  # the first, and so the largest, size of each level
    widths = np.clip(np.ceil(sizes[tops] / cell), 1, capacity).astype(np.int64)
    demand = np.add.reduceat(counts, tops)

    patterns = np.diag(capacity // widths)
    inverse, uses = np.diag(1 / np.diag(patterns)), demand / np.diag(patterns)
    _simplex(
        widths, patterns, inverse, uses, np.empty((2, wanted)), np.empty(capacity + 1), np.empty(capacity + 1, np.int64)
    )

    repeats = np.maximum(uses + 1e-6, 0).astype(np.int64)
    covered = repeats @ patterns
    safe = (covered <= demand).all() and (patterns * sizes[tops]).sum(axis=1).max() <= limit
    if not safe or patterns[repeats > 0].sum(axis=1).max(initial=0) > greedy.most:
        return None
    before, level = np.cumsum(counts) - counts, np.searchsorted(tops, np.arange(len(sizes)), side="right") - 1
    taken = np.clip((covered + before[tops])[level] - before, 0, counts)  # a level's largest samples
    return Patterns(patterns, repeats, taken, replace(greedy, counts=counts - taken))


@in_place_kernel
def _simplex(
    widths: Ints, patterns: Ints, inverse: Floats, uses: Floats, vectors: Floats, worth: Floats, last: Ints
) -> None:
    """The revised simplex method, from a basis of `patterns` and its `inverse`. Each pivot takes levels × capacity."""
    levels, prices, direction = len(widths), vectors[0], vectors[1]
    for _ in range(_PIVOTS * levels):
        for room in range(len(worth)):
            worth[room], last[room] = 0.0, -1
        for level in range(levels):
            prices[level] = direction[level] = 0.0
            for row in range(levels):
                prices[level] += inverse[row, level]
            price, width = prices[level], widths[level]
            for room in range(width if price > worth[width] else len(worth), len(worth)):
                if worth[room - width] + price > worth[room]:
                    worth[room], last[room] = worth[room - width] + price, level
        if worth[-1] < 1 + 1e-6:
            return

        room = len(worth) - 1
        while last[room] >= 0:
            for row in range(levels):
                direction[row] += inverse[row, last[room]]
            room -= widths[last[room]]
        leaving, step = 0, np.inf
        for row in range(levels):
            if direction[row] > 1e-9 and uses[row] / direction[row] < step:
                leaving, step = row, uses[row] / direction[row]

        for level in range(levels):
            patterns[leaving, level] = 0
            inverse[leaving, level] /= direction[leaving]
        room = len(worth) - 1
        while last[room] >= 0:
            patterns[leaving, last[room]] += 1
            room -= widths[last[room]]
        for row in range(levels):
            uses[row] = step if row == leaving else uses[row] - step * direction[row]
            for level in range(levels if row != leaving else 0):
                inverse[row, level] -= direction[row] * inverse[leaving, level]
