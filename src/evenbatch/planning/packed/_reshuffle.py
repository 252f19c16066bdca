"""Make an epoch out of a fixed packing, for when the fit is too tight to partition a fresh shuffle."""

import numpy as np

from evenbatch._support.kernels import kernel
from evenbatch._support.random import draw
from evenbatch._support.types import Ints
from evenbatch.planning._items import class_of, refill, totals
from evenbatch.planning._size_classes import SizeClasses
from evenbatch.planning.packed._instance import Instance, excess, replace

_DENSE = 256  # samples a class, past which exchanging equal ones gives all the variety that is needed


def reshuffle(classes: SizeClasses, instance: Instance, items: Ints, offsets: Ints, key: int) -> None:
    """Exchange samples of equal size at random, then samples of like size where their batches have the room."""
    refill(items, classes, key)
    if len(items) < _DENSE * len(classes.counts):
        _swap_neighbours(instance, items, offsets, np.argsort(class_of(items), kind="stable"), key)


def split(classes: SizeClasses, items: Ints, offsets: Ints, count: int) -> Ints:
    """Halve the dearest batches until there are `count`, and return the new offsets."""
    while (short := count + 1 - len(offsets)) > 0:
        paid = totals(items, offsets, classes.costs, classes.padded)
        halvable = np.flatnonzero(np.diff(offsets) > 1)
        chosen = halvable[np.argsort(-paid[halvable], kind="stable")[:short]]
        offsets = np.insert(offsets, chosen + 1, (offsets[chosen] + offsets[chosen + 1]) // 2)
    return offsets


@kernel
def _swap_neighbours(instance: Instance, items: Ints, offsets: Ints, ranked: Ints, key: int) -> None:
    """Try to swap each sample with one at a random distance in `ranked`, from far to near, until one fits. Linear."""
    owners = np.empty(len(items), np.int64)
    loads = np.zeros((len(offsets) - 1, len(instance.limits)))
    for batch in range(len(loads)):
        for place in range(offsets[batch], offsets[batch + 1]):
            owners[place] = batch
            replace(instance, loads, batch, class_of(items[place]), instance.vacancy)
    for rank in range(1, len(ranked)):
        for reach in (256, 32, 4):
            here, there = ranked[rank], ranked[rank - draw(key + reach, rank, min(rank, reach) + 1)]
            one, other = class_of(items[here]), class_of(items[there])
            if not excess(instance, loads, owners[here], other, one) + excess(
                instance, loads, owners[there], one, other
            ):
                items[here], items[there] = items[there], items[here]
                replace(instance, loads, owners[here], other, one)
                replace(instance, loads, owners[there], one, other)
                break
