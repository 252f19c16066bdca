"""Group batches into steps. A step waits for its dearest batch, so batches of like cost belong together."""

import math
from collections.abc import Iterator

import numpy as np

from evenbatch._support.random import key_of, permutation, shuffle_between
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import index_of, item_of, totals
from evenbatch.planning._size_classes import SizeClasses

_FAIR = 1.5  # how much more than under a plain shuffle a packed step's mean size may vary
_WINDOWS = (64, 16, 4, 2, 1)  # steps
_FEW = 16  # samples a batch
_NEARLY_FREE = 1.002


def by_cost(paid: Floats, window: int | None = None) -> Ints:
    """Order the batches from the dearest down, within each `window` of consecutive ones."""
    sortable = (paid / (paid.max() or 1)).astype(np.float32).view(np.int32).astype(np.int64)
    order = item_of(-sortable, np.arange(len(paid)))  # no two keys are equal, so every sort gives the same result
    window = window or len(paid)
    whole = len(paid) // window * window
    order[:whole].reshape(-1, window).sort()
    order[whole:].sort()
    return index_of(order)


def drift_from_mean(classes: SizeClasses, items: Ints, offsets: Ints) -> list[Floats]:
    """For each column that varies, each batch's sum of (size − mean size), in standard deviations."""
    drift = []
    for sizes in classes.sizes.T:
        if np.ptp(sizes):
            centred = sizes / sizes.max() - np.average(sizes / sizes.max(), weights=classes.counts)
            standard = centred / np.sqrt(np.average(centred * centred, weights=classes.counts))
            drift.append(totals(items, offsets, standard[:, None].copy(), np.zeros(1, bool)))
    return drift


def by_cost_while_fair(paid: Floats, counts: Ints, drift: list[Floats], slots: int, key: int) -> Ints:
    """Group by cost over the widest window that leaves each step close to a fair draw.

    Batches of a few samples cannot be level in cost and fair as well. They stay fair only where that is nearly free.
    """
    steps, samples = len(paid) // slots, int(counts.sum())

    def by_step(values: Floats | Ints, order: Ints) -> Floats | Ints:
        return values[order].reshape(steps, slots)

    def spread(order: Ints) -> float:
        """The deviation of a step's mean size, as a multiple of a plain shuffle's."""
        held = np.maximum(by_step(counts, order).sum(axis=1), 1)
        widest = max(float((by_step(column, order).sum(axis=1) / held).std()) for column in drift)
        return widest * math.sqrt(samples / steps)

    def time(order: Ints) -> float:
        return float(by_step(paid, order).max(axis=1).sum())

    def narrower() -> Iterator[Ints]:
        yield from (by_cost(paid, window * slots) for window in _WINDOWS if window < steps)
        # Last, forget the cost: give each step one batch from each band of mean size.
        bands = np.argsort(drift[0] / np.maximum(counts, 1), kind="stable")
        shuffle_between(bands, np.arange(0, len(bands) + 1, steps), key_of(key, "bands"))
        yield bands.reshape(slots, steps).T.ravel()

    fastest = fairest = by_cost(paid)
    if slots == 1 or (least := spread(fastest)) <= _FAIR:
        return fastest
    for order in narrower():
        if samples < _FEW * len(paid) and time(order) > time(fastest) * _NEARLY_FREE:
            return fastest
        if (here := spread(order)) <= _FAIR:
            return order
        if here < least:
            fairest, least = order, here
    return fairest


def shuffled_steps(order: Ints, slots: int, key: int) -> Ints:
    """Shuffle the steps, and the slots within each, so that no rank always draws the dearest batch."""
    order = order.reshape(-1, slots)[permutation(len(order) // slots, key_of(key, "steps"))].ravel()
    shuffle_between(order, np.arange(0, len(order) + 1, slots), key_of(key, "slots"))
    return order
