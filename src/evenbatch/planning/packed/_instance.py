"""The packing problem, as its kernels see it."""

from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import helper
from evenbatch._support.types import Floats
from evenbatch.planning._size_classes import SizeClasses


class Instance(NamedTuple):
    """The size classes, and after them one more, `vacancy`, of no size or cost."""

    sizes: Floats  # (classes + 1, columns + 1): each column that has a limit, and last the cost
    limits: Floats  # (columns,)
    vacancy: int


def instance_of(classes: SizeClasses) -> Instance:
    """Powers of two bring the limits near 1, so that columns can be compared and sums stay exact."""
    limited = np.flatnonzero(np.isfinite(classes.limits))
    scale = np.ldexp(1.0, -np.frexp(classes.limits[limited])[1])
    sizes = np.zeros((len(classes.counts) + 1, len(limited) + 1))
    sizes[:-1, :-1], sizes[:-1, -1] = classes.sizes[:, limited] * scale, sum(classes.costs.T)
    return Instance(sizes, classes.limits[limited] * scale, len(classes.counts))


@helper
def excess(instance: Instance, loads: Floats, batch: int, gained: int) -> float:
    """How far over its limits a batch would be with one more sample, of the class `gained`."""
    sizes, limits, _ = instance
    over: float = max(loads[batch, 0] + sizes[gained, 0] - limits[0], 0.0)
    for column in range(1, len(limits)):  # usually there are no more, and the loop is never set up
        over += max(loads[batch, column] + sizes[gained, column] - limits[column], 0.0)
    return over


@helper
def excess_after_swap(instance: Instance, loads: Floats, giver: int, taker: int, out: int, back: int) -> float:
    """How far over their limits two batches would be if they swapped samples of the classes `out` and `back`."""
    sizes, limits, _ = instance
    over = 0.0
    for column in range(len(limits)):
        moved, limit = sizes[out, column] - sizes[back, column], limits[column]
        over += max(loads[giver, column] - moved - limit, 0.0) + max(loads[taker, column] + moved - limit, 0.0)
    return over


@helper
def replace(sizes: Floats, loads: Floats, batch: int, gained: int, lost: int) -> None:
    for column in range(sizes.shape[1]):
        loads[batch, column] += sizes[gained, column] - sizes[lost, column]
