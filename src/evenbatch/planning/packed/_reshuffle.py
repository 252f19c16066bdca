"""Make an epoch out of a fixed packing, for when the fit is too tight to partition a fresh shuffle."""

import numpy as np

from evenbatch._support.kernels import in_place_kernel
from evenbatch._support.random import draw
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import class_of, totals
from evenbatch.planning._size_classes import SizeClasses
from evenbatch.planning._sorting import ascending
from evenbatch.planning.packed._instance import Instance, excess_after_swap, replace

_DENSE = 256  # samples a class, past which exchanging equal ones gives all the variety that is needed


def swap_neighbours(instance: Instance, tightest: int, items: Ints, offsets: Ints, key: int) -> None:
    """Exchange samples of like size at random, where their batches have the room."""
    if len(items) < _DENSE * instance.vacancy:
        sizes, owners = instance.sizes[class_of(items)], np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        _swap(instance, items, owners, np.add.reduceat(sizes, offsets[:-1]), ascending(sizes[:, tightest]), key)


def split(classes: SizeClasses, items: Ints, offsets: Ints, count: int) -> Ints:
    """Halve the costliest batches until there are `count`, and return the new offsets."""
    while (short := count + 1 - len(offsets)) > 0:
        costs = totals(items, offsets, classes.costs, classes.padded).sum(axis=0)
        halvable = np.flatnonzero(np.diff(offsets) > 1)
        chosen = halvable[np.argsort(-costs[halvable], kind="stable")[:short]]
        offsets = np.insert(offsets, chosen + 1, (offsets[chosen] + offsets[chosen + 1]) // 2)
    return offsets


@in_place_kernel
def _swap(instance: Instance, items: Ints, owners: Ints, loads: Floats, ranked: Ints, key: int) -> None:
    """Try to swap each sample with one at a random distance in `ranked`, from far to near, until one fits. Linear."""
    for rank in range(1, len(ranked)):
        for radius in (256, 32, 4):
            here, there = ranked[rank], ranked[rank - draw(key + radius, rank, min(rank, radius) + 1)]
            given, taken = class_of(items[here]), class_of(items[there])
            if not excess_after_swap(instance, loads, owners[here], owners[there], given, taken):
                items[here], items[there] = items[there], items[here]
                replace(instance.sizes, loads, owners[here], taken, given)
                replace(instance.sizes, loads, owners[there], given, taken)
                break
