"""Even out a shuffle, so that every run of it holds its share of each column.

A random run is too large in one column and too small in another. Where several columns are nearly full, it then fits no
chunk of batches. This is a greedy self-balancing walk: the runs are read side by side, and two of them exchange their
next samples if that brings their sums closer together.
"""

import numpy as np

from evenbatch._support.kernels import in_place_kernel
from evenbatch._support.random import draw, key_of
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import class_of
from evenbatch.planning.packed._instance import Instance


def even_out(instance: Instance, items: Ints, runs: int, key: int) -> None:
    """Reorder `items` in place. Linear."""
    bounds = np.arange(runs + 1) * len(items) // runs
    _even_out(instance.sizes, items, bounds, np.zeros((runs, len(instance.limits))), key_of(key, "runs"))


@in_place_kernel
def _even_out(sizes: Floats, items: Ints, bounds: Ints, sums: Floats, key: int) -> None:
    runs, columns = sums.shape
    for place in range(len(items) // runs):
        turn = draw(key, place, runs)  # a round of a round-robin tournament pairs the runs
        for pair in range(runs // 2):
            first, second = (turn + pair) % runs, (turn + runs - 1 - pair) % runs
            here, there = bounds[first] + place, bounds[second] + place
            widening = 0.0
            for column in range(columns):
                difference = sizes[class_of(items[here]), column] - sizes[class_of(items[there]), column]
                widening += difference * (sums[first, column] - sums[second, column])
            if widening > 0:
                items[here], items[there] = items[there], items[here]
            for column in range(columns):
                sums[first, column] += sizes[class_of(items[here]), column]
                sums[second, column] += sizes[class_of(items[there]), column]
