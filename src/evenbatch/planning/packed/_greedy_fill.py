"""Fill one chunk's packed batches greedily, at about log(batches) steps a sample.

This is longest-processing-time scheduling: from the costliest sample down, each goes to the cheapest batch with room.
"""

import numpy as np

from evenbatch._support.kernels import helper
from evenbatch._support.random import draw
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import INDEX_BITS, blank, class_of
from evenbatch.planning.packed._instance import Instance, excess
from evenbatch.planning.packed._local_search import Chunk

DIGIT = 10  # the most bits that a pass of the sort looks at
_SCAN = 64  # batches to search for room, when the cheapest has none
_RIVALS = 4
_BATCH_BITS = 26  # the widest chunk is 32 times the most slots
_CLOSED = 1 << 62


@helper
def sort_by_class(items: Ints, classes: int, spare: Ints, cursors: Ints) -> None:
    """A stable radix sort, which puts the costliest first. One pass for up to 1,024 classes."""
    bits = 1
    while 1 << bits < classes:
        bits += 1
    passes = (bits + DIGIT - 1) // DIGIT
    digit = (bits + passes - 1) // passes
    mask = (1 << digit) - 1
    for done in range(passes):
        shift = INDEX_BITS + done * digit
        for value in range(mask + 2):
            cursors[value] = 0
        for place in range(len(items)):
            spare[place] = items[place]
            cursors[(items[place] >> shift & mask) + 1] += 1
        for value in range(mask + 1):
            cursors[value + 1] += cursors[value]
        for place in range(len(items)):
            value = spare[place] >> shift & mask
            items[cursors[value]] = spare[place]
            cursors[value] += 1


@helper
def fill(
    instance: Instance, chunk: Chunk, items: Ints, owners: Ints, tree: Ints, nearly_full: Floats, key: int
) -> None:
    """Give each of `items` in turn to the cheapest batch with room, or else to one that it overfills least.

    A tournament tree of `cost << _BATCH_BITS | batch` finds the cheapest with no branch to mispredict. A batch with no
    room for even the smallest sample is closed, and loses to every open one.
    """
    sizes, limits, vacancy = instance
    members, bounds, loads = chunk
    width, cost, total = len(loads), len(limits), 0.0
    for column in range(cost + 1):
        smallest = np.inf
        total = 0.0
        for place in range(len(items)):
            size = sizes[class_of(items[place]), column]
            smallest = min(smallest, size)
            total += size
        nearly_full[column] = limits[column] - smallest if column < cost else np.inf
        for batch in range(width):
            loads[batch, column] = 0.0
    scale = 2.0 ** (61 - _BATCH_BITS) / total
    for place in range(width):  # one sample each, in a random order so that a batch's number says nothing about it
        bounds[place] = tree[place] = tree[width + place] = 0
        there = draw(key + 1, place, place + 1)
        owners[place] = owners[there]
        owners[there] = place

    for place in range(len(items)):
        size_class = class_of(items[place])
        batch = owners[place] if place < width else tree[1] & (1 << _BATCH_BITS) - 1
        if cost > 1 and place >= width >= _RIVALS:  # of a few cheap batches, take the emptiest where this is large
            lowest = np.inf
            for rival in range(_RIVALS, 2 * _RIVALS):
                other, overlap = tree[rival] & (1 << _BATCH_BITS) - 1, 0.0
                for column in range(cost):
                    overlap += loads[other, column] * sizes[size_class, column]
                if overlap < lowest and tree[rival] < _CLOSED:
                    batch, lowest = other, overlap
        least = excess(instance, loads, batch, size_class)
        if least:
            other = draw(key + 2, place, width)
            for _ in range(min(width, _SCAN)):
                other = other + 1 if other + 1 < width else 0
                over = excess(instance, loads, other, size_class)
                if over < least or (over == least and loads[other, cost] < loads[batch, cost]):
                    batch, least = other, over
        owners[place] = batch
        bounds[batch] += 1
        closed = False
        for column in range(cost + 1):
            loads[batch, column] += sizes[size_class, column]
            closed |= loads[batch, column] > nearly_full[column]
        entry = np.int64(loads[batch, cost] * scale) << _BATCH_BITS | batch | (_CLOSED if closed else 0)
        node = np.uint64(width + batch)
        while node > 1:
            tree[node] = entry
            entry = min(entry, tree[node ^ np.uint64(1)])
            node >>= np.uint64(1)
        tree[1] = entry

    end = np.int64(0)
    for batch in range(width):  # `bounds` goes from counts to ends, and then back to starts
        bounds[batch] += end
        members[bounds[batch]] = blank(vacancy)
        end = bounds[batch] + 1
    bounds[width] = end
    for place in range(len(items) - 1, -1, -1):
        bounds[owners[place]] -= 1
        members[bounds[owners[place]]] = items[place]
