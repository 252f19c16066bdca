"""Put size classes that are within `jitter` of each other in one band, where all count as the largest.

This is bucketing by length. The word "bucket" is kept for the labels that a user gives.
"""

import math
from dataclasses import dataclass

import numpy as np

from evenbatch._support.kernels import in_place_kernel
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._size_classes import SizeClasses
from evenbatch.planning._sorting import numbered

_GAIN = 0.025  # in a batch's count under a cap, for which a band ends early


@dataclass(frozen=True, eq=False)
class Cells:
    """A cell is one band of each padded dimension. A band lies in one bucket."""

    of_class: Ints  # (classes,)
    examples: Ints  # (cells,) a class in each
    counts: Ints  # (cells,)
    bands: list[Ints]  # for each padded dimension, each cell's band
    sizes: Floats  # (classes, columns), raised to the band's largest
    costs: Floats


def cells_of(classes: SizeClasses, jitter: float, cap: float = math.inf) -> Cells:
    """`cap` is on a batch's cost. A sort of the classes for each padded dimension."""
    bands, sizes, costs = [], classes.sizes.copy(), classes.costs.copy()
    for column in np.flatnonzero(classes.padded):
        lengths = classes.sizes[:, column].copy()
        holds, gain = classes.limits[column] / np.maximum(lengths, 1e-200), 3 * jitter
        if cap < math.inf:
            holds, gain = np.minimum(holds, cap / sum(classes.costs.T)), _GAIN
        numbers, tops = np.empty((2, len(lengths)), np.int64)
        order = np.lexsort((-lengths, classes.buckets))
        _number_bands(order, lengths, classes.buckets, np.floor(holds), jitter, gain, numbers, tops)
        bands.append(numbers)
        sizes[:, column], costs[:, column] = lengths[tops], classes.costs[tops, column]
    bands = bands or [classes.buckets]
    cells, examples = numbered(bands[0])
    for more in bands[1:]:
        cells, examples = numbered(cells * (more.max() + 1) + more)
    counts = np.bincount(cells, classes.counts).astype(np.int64)
    return Cells(cells, examples, counts, [numbers[examples] for numbers in bands], sizes, costs)


@in_place_kernel
def _number_bands(
    order: Ints, sizes: Floats, buckets: Ints, holds: Floats, jitter: float, gain: float, numbers: Ints, tops: Ints
) -> None:
    """Give each class, in `order` by bucket and size, its band's number and largest class. Linear.

    A band also ends where a batch `holds` more of the next size, by more than `gain`: 100 and 101 are within 2% of
    each other, but under a budget of 200 only one of them comes in pairs.
    """
    number, top = 0, order[0]
    for size_class in order:
        too_small = sizes[size_class] * (1 + jitter) < sizes[top] or holds[size_class] > holds[top] * (1 + gain)
        if too_small or buckets[size_class] != buckets[top]:
            number, top = number + 1, size_class
        numbers[size_class], tops[size_class] = number, top
