"""Plain bin packing of one dimension, on the counts of each size. It uses no seed.

Each bin starts with the largest sample left. A bin's pattern is repeated for as long as the counts last, so the work
grows with the number of distinct sizes, not of samples.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from evenbatch._support.kernels import helper, kernel
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import item_of

_MANY_CLASSES = 1 << 13  # past this, only two gaps are tried
_ONLY_COUNT = np.empty(0, np.int64)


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
        return _pack(self.sizes, self.counts, self.limit, self.most, self.gap, _ONLY_COUNT, _ONLY_COUNT)

    def expand(self) -> tuple[Ints, Ints]:
        """Return items that hold only a class, and the offsets of the bins."""
        items, offsets = np.empty(self.counts.sum(), np.int64), np.zeros(self.count + 1, np.int64)
        _pack(self.sizes, self.counts, self.limit, self.most, self.gap, items, offsets)
        return items, offsets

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


@kernel
def _pack(sizes: Floats, counts: Ints, limit: float, most: int, gap: float, items: Ints, offsets: Ints) -> int:
    """Fill bins of at most `most` samples, and count them. With no `items` to write to, only count.

    This is first-fit decreasing, except that where the next size would leave more than `gap` free, the bin ends with
    two samples of middling size if they fit better. That saves small samples, which are what fills gaps later.
    """
    left = counts.copy()
    skip = np.arange(len(sizes) + 1)  # leads past classes that have run out
    pattern, uses = np.empty(len(sizes), np.int64), np.zeros(len(sizes), np.int64)
    bins = 0
    while True:
        room, held, length = limit, 0, 0
        size_class = _next_left(skip, 0)
        if size_class == len(sizes):
            return bins
        while size_class < len(sizes) and held < most:
            largest, take = size_class, min(left[size_class] - uses[size_class], most - held)
            if sizes[size_class]:
                take = int(min(take, room / sizes[size_class]))
            if gap < room - take * sizes[size_class] < sizes[size_class]:
                if take > 1:
                    take -= 1  # stop short, so that the last place is looked at by itself
                elif 0 < held <= most - 2:
                    size_class = _better_pair(sizes, left, uses, skip, size_class, room)
            if not uses[size_class]:
                pattern[length] = size_class
                length += 1
            uses[size_class] += take
            room -= take * sizes[size_class]
            held += take
            size_class = _largest_within(sizes, left, uses, skip, largest, room)

        repeats = left[pattern[0]]
        for size_class in pattern[:length]:
            repeats = min(repeats, left[size_class] // uses[size_class])
        if len(items):
            for bin_ in range(bins, bins + repeats):
                place = offsets[bin_]
                for size_class in pattern[:length]:
                    for _ in range(uses[size_class]):
                        items[place] = item_of(size_class, 0)
                        place += 1
                offsets[bin_ + 1] = place
        bins += repeats
        for size_class in pattern[:length]:
            left[size_class] -= repeats * uses[size_class]
            uses[size_class] = 0
            if not left[size_class]:
                skip[size_class] = size_class + 1


@helper
def _better_pair(sizes: Floats, left: Ints, uses: Ints, skip: Ints, single: int, room: float) -> int:
    """Return the larger class of the pair that best fills `room`, or `single` if it fills it as well alone.

    Of pairs that are as good, the one nearest to two halves wins.
    """
    best, gap = single, room - sizes[single]
    size_class = _first_within(sizes, room / 2)
    for _ in range(min(256, 4 + (1 << 19) // len(sizes))):
        if not gap or size_class < single:
            break
        if size_class < len(sizes) and left[size_class] > uses[size_class]:
            uses[size_class] += 1
            mate = _largest_within(sizes, left, uses, skip, single, room - sizes[size_class])
            uses[size_class] -= 1
            if mate < len(sizes) and room - sizes[size_class] - sizes[mate] < gap:
                best, gap = size_class, room - sizes[size_class] - sizes[mate]
        size_class -= 1
    return best


@helper
def _largest_within(sizes: Floats, left: Ints, uses: Ints, skip: Ints, start: int, room: float) -> int:
    """The largest class from `start` on that fits `room` and that the pattern has not used up, or `len(sizes)`."""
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
