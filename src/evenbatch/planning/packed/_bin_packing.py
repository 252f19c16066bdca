"""Plain bin packing of one dimension, on the counts of each size. It uses no seed.

Each bin starts with the largest sample left. A bin's pattern is repeated for as long as the counts last, so the work
grows with the number of distinct sizes, not of samples.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from evenbatch._support.kernels import helper, in_place_kernel
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import blank

_MANY_CLASSES = 1 << 13  # past this, only two gaps are tried
_ONLY_COUNT = np.empty(0, np.int64)


class _Stock(NamedTuple):
    sizes: Floats
    left: Ints  # the samples of each class that no bin holds yet
    uses: Ints  # of those, the ones in the open bin
    skip: Ints  # leads past classes that have run out


@dataclass(frozen=True, eq=False)
class Bins:
    """The recipe for a packing, which can be counted without visiting the samples."""

    sizes: Floats  # from the largest down
    counts: Ints
    limit: float
    most: int  # samples a bin
    gap: float  # see `_pack`

    @cached_property
    def count(self) -> int:
        return self._pack(_ONLY_COUNT, _ONLY_COUNT)

    def expand(self) -> tuple[Ints, Ints]:
        """Return items that hold only a class, and the offsets of the bins."""
        items, offsets = np.empty(self.counts.sum(), np.int64), np.zeros(self.count + 1, np.int64)
        self._pack(items, offsets)
        return items, offsets

    def _pack(self, items: Ints, offsets: Ints) -> int:
        classes = len(self.sizes)
        skip = np.append(np.arange(classes) + (self.counts == 0), classes)
        stock = _Stock(self.sizes, self.counts.copy(), np.zeros(classes, np.int64), skip)
        return _pack(stock, self.limit, self.most, self.gap, np.empty(classes, np.int64), items, offsets)

    def loosened(self, count: int) -> Self:
        """A packing into at most `count` bins that leaves some room in each, if that is possible."""
        spare = 1 - self.count / count
        for share in (0.9, 0.5, 0.1):
            limit = self.limit * (1 - spare * share)
            looser = replace(self, sizes=np.minimum(self.sizes, limit), limit=limit)
            if looser.count <= count:
                return looser
        return self


def fewest_bins(sizes: Floats, counts: Ints, limit: float, most: int, enough: int) -> Bins:
    """Search for the gap that gives the fewest bins, or few `enough`. Never worse than first-fit decreasing."""

    def improved(best: Bins, gaps: list[float]) -> Bins:
        for gap in gaps:
            if best.count > enough and (trial := replace(best, gap=gap)).count < best.count:
                best = trial
        return best

    best = Bins(sizes, counts, limit, most, gap=limit)
    if len(sizes) > _MANY_CLASSES:
        return improved(best, [0.0])
    best = improved(best, [limit * sixteenths / 16 for sixteenths in range(6)])
    for stride in (limit / 32, limit / 64):
        best = improved(best, [abs(best.gap - stride), best.gap + stride])
    return best


@in_place_kernel
def _pack(stock: _Stock, limit: float, most: int, gap: float, pattern: Ints, items: Ints, offsets: Ints) -> int:
    """Fill bins of at most `most` samples, and count them. With no `items` to write to, only count.

    This is first-fit decreasing, except that where the next size would leave more than `gap` free, the bin ends with
    two samples of middling size if they fit better. That saves small samples, which are what fills gaps later.
    """
    sizes, left, uses, skip = stock
    bins = 0
    while True:
        room, samples, length = limit, 0, 0
        size_class = _next_left(skip, skip[0])
        if size_class == len(sizes):
            return bins
        while size_class < len(sizes) and samples < most:
            largest, take = size_class, min(left[size_class] - uses[size_class], most - samples)
            if sizes[size_class]:
                take = int(min(take, room / sizes[size_class]))
            if gap < room - take * sizes[size_class] < sizes[size_class]:
                if take > 1:
                    take -= 1  # stop short, so that the last place is looked at by itself
                elif 0 < samples <= most - 2:
                    size_class = _better_pair(stock, size_class, room)
            if not uses[size_class]:
                pattern[length] = size_class
                length += 1
            uses[size_class] += take
            room -= take * sizes[size_class]
            samples += take
            size_class = _largest_within(stock, largest, room)

        repeats = left[pattern[0]]
        for size_class in pattern[:length]:
            repeats = min(repeats, left[size_class] // uses[size_class])
        if len(items):
            for bin_ in range(bins, bins + repeats):
                place = offsets[bin_]
                for size_class in pattern[:length]:
                    for _ in range(uses[size_class]):
                        items[place] = blank(size_class)
                        place += 1
                offsets[bin_ + 1] = place
        bins += repeats
        for size_class in pattern[:length]:
            left[size_class] -= repeats * uses[size_class]
            uses[size_class] = 0
            if not left[size_class]:
                skip[size_class] = size_class + 1


@helper
def _better_pair(stock: _Stock, single: int, room: float) -> int:
    """Return the larger class of the pair that best fills `room`, or `single` if it fills it as well alone.

    Of pairs that are as good, the one nearest to two halves wins.
    """
    sizes, left, uses, _ = stock
    best, gap = single, room - sizes[single]
    size_class = _first_within(sizes, room / 2)
    for _ in range(min(256, 4 + (1 << 17) // len(sizes))):
        if not gap or size_class < single:
            break
        if size_class < len(sizes) and left[size_class] > uses[size_class]:
            uses[size_class] += 1
            mate = _largest_within(stock, single, room - sizes[size_class])
            uses[size_class] -= 1
            if mate < len(sizes) and room - sizes[size_class] - sizes[mate] < gap:
                best, gap = size_class, room - sizes[size_class] - sizes[mate]
        size_class -= 1
    return best


@helper
def _largest_within(stock: _Stock, start: int, room: float) -> int:
    """The largest class from `start` on that fits `room` and that the pattern has not used up, or `len(sizes)`."""
    sizes, left, uses, skip = stock
    size_class = _next_left(skip, max(start, _first_within(sizes, room)))
    while size_class < len(sizes) and left[size_class] == uses[size_class]:
        size_class = _next_left(skip, size_class + 1)
    return size_class


@helper
def _first_within(sizes: Floats, room: float) -> int:
    low, high = 0, len(sizes)
    while low < high:
        middle = (low + high) // 2
        if sizes[middle] > room:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def _next_left(skip: Ints, size_class: int) -> int:
    """The first class from `size_class` on that has samples left. Paths are halved, as in union-find."""
    while skip[size_class] != size_class:
        skip[size_class] = skip[skip[size_class]]
        size_class = skip[size_class]
    return size_class
