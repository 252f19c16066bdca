"""Fill one chunk's packed batches greedily, at about log(batches) steps a sample.

This is longest-processing-time scheduling: from the dearest sample down, each goes to the cheapest batch with room.
Local search then repairs what is over budget, and balances the costs.
"""

import numpy as np

from evenbatch._support.kernels import helper
from evenbatch._support.random import draw
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import INDEX_BITS, class_of, item_of
from evenbatch.planning.packed._instance import Instance, excess
from evenbatch.planning.packed._local_search import Chunk, balance, repair

_SCAN = 64  # batches to search for room, when the cheapest has none
_REPAIR = 2048  # swaps a batch that the repair may look at, however small the effort
_BATCH_BITS = 26  # the widest chunk is 32 times the most slots
_CLOSED = 1 << 62


@helper
def fill_chunk(instance: Instance, items: Ints, ends: Ints, effort: int, loose: bool, key: int) -> int:
    """Reorder `items` into `len(ends)` batches, followed by the samples that do not fit. Return how many fit.

    If `loose`, each round of samples, one for each batch, is assigned in a random order.
    """
    width, vacancy = len(ends), item_of(instance.vacancy, 0)
    ordered = _sorted_by_class(items, instance.vacancy)
    if loose:
        for here in range(len(ordered)):
            there = here - draw(key, here, here % width + 1)
            ordered[here], ordered[there] = ordered[there], ordered[here]
    loads, paid = np.zeros((width, len(instance.limits))), np.zeros(width)
    owners = _assign(instance, ordered, loads, paid, key)

    bounds = np.zeros(width + 1, np.int64)
    for owner in owners:
        bounds[owner + 1] += 1
    members = np.empty(len(items) + width, np.int64)
    for batch in range(width):
        ends[batch] = bounds[batch]
        bounds[batch + 1] += bounds[batch] + 1
        members[bounds[batch + 1] - 1] = vacancy
    for place in range(len(ordered)):
        members[ends[owners[place]]] = ordered[place]
        ends[owners[place]] += 1

    chunk = Chunk(members, bounds, loads, paid)
    placed = len(items) - repair(instance, chunk, max(effort * len(items), _REPAIR * width), key, items)
    balance(instance, chunk, effort * len(items), key)
    place = 0
    for batch in range(width):
        for member in range(bounds[batch], bounds[batch + 1]):
            if members[member] != vacancy:
                items[place] = members[member]
                place += 1
        ends[batch] = place
    return placed


@helper
def _sorted_by_class(items: Ints, classes: int) -> Ints:
    """A stable radix sort into a new array, which puts the dearest first. One pass for up to 1,024 classes."""
    bits = 1
    while 1 << bits < classes:
        bits += 1
    passes = (bits + 9) // 10
    digit = (bits + passes - 1) // passes
    mask = (1 << digit) - 1
    for shift in range(INDEX_BITS, INDEX_BITS + bits, digit):
        cursors = np.zeros(mask + 2, np.int64)
        for item in items:
            cursors[(item >> shift & mask) + 1] += 1
        for value in range(mask + 1):
            cursors[value + 1] += cursors[value]
        ordered = np.empty(len(items), np.int64)
        for item in items:
            ordered[cursors[item >> shift & mask]] = item
            cursors[item >> shift & mask] += 1
        items = ordered
    return items


@helper
def _assign(instance: Instance, ordered: Ints, loads: Floats, paid: Floats, key: int) -> Ints:
    """Give each sample to the cheapest batch with room, or else to one that it overfills least. Return the owners.

    A tournament tree of `cost << _BATCH_BITS | batch` finds the cheapest with no branch to mispredict. A batch with no
    room for even the smallest sample is closed, and loses to every open one.
    """
    sizes, costs, limits, vacancy = instance
    width, total = len(paid), 0.0
    for item in ordered:
        total += costs[class_of(item)]
    nearly_full = np.zeros(len(limits))
    for column in range(len(limits)):
        smallest = limits[column]
        for item in ordered:
            smallest = min(smallest, sizes[class_of(item), column])
        nearly_full[column] = limits[column] - smallest
    scale = 2.0 ** (61 - _BATCH_BITS) / total
    tree = np.zeros(2 * width, np.int64)
    owners = np.empty(len(ordered), np.int64)
    for place in range(width):  # one sample each, in a random order so that a batch's number says nothing about it
        there = draw(key + 1, place, place + 1)
        owners[place] = owners[there]
        owners[there] = place

    for place in range(len(ordered)):
        size_class = class_of(ordered[place])
        if place < width:
            batch = owners[place]
        else:
            batch = tree[1] & (1 << _BATCH_BITS) - 1
            if excess(instance, loads, batch, size_class, vacancy):
                batch = _with_room(instance, loads, paid, size_class, batch, draw(key + 2, place, width))
        owners[place] = batch
        paid[batch] += costs[size_class]
        closed = False
        for column in range(len(limits)):
            loads[batch, column] += sizes[size_class, column]
            closed |= loads[batch, column] > nearly_full[column]
        entry = np.int64(paid[batch] * scale) << _BATCH_BITS | batch | (_CLOSED if closed else 0)
        node = np.uint64(width + batch)
        while node > 1:
            tree[node] = entry
            entry = min(entry, tree[node ^ np.uint64(1)])
            node >>= np.uint64(1)
        tree[1] = entry
    return owners


@helper
def _with_room(instance: Instance, loads: Floats, paid: Floats, size_class: int, best: int, batch: int) -> int:
    """Of `best` and the batches after `batch`, the cheapest of those that `size_class` overfills least."""
    least = excess(instance, loads, best, size_class, instance.vacancy)
    for _ in range(min(len(paid), _SCAN)):
        batch = batch + 1 if batch + 1 < len(paid) else 0
        over = excess(instance, loads, batch, size_class, instance.vacancy)
        if over < least or (over == least and paid[batch] < paid[best]):
            best, least = batch, over
    return best
