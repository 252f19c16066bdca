"""Share one block's samples among its packed batches, at about log(batches) steps a sample.

Samples are handed out from the dearest down, each to the cheapest batch with room. Trades then mend what is over
budget, and level the costs.
"""

import numpy as np

from evenbatch._support.kernels import helper
from evenbatch._support.random import draw
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._trade import Block, Table, excess, level, mend

_SCAN = 64  # batches to search for room, when the cheapest has none
_MEND = 2048  # swaps a batch that mending may look at, however small the effort
_BATCH_BITS = 26  # the widest block is 32 times the most slots
_CLOSED = 1 << 62


@helper
def fill_block(table: Table, hand: Ints, ends: Ints, effort: int, loose: bool, key: int) -> int:
    """Reorder `hand` into `len(ends)` batches, followed by the samples that do not fit. Return how many fit.

    If `loose`, each round of samples, one for each batch, is handed out in a random order.
    """
    width, nothing = len(ends), table.nothing << 32
    ordered = _sorted_by_kind(hand, table.nothing)
    if loose:
        for here in range(len(ordered)):
            there = here - draw(key, here, here % width + 1)
            ordered[here], ordered[there] = ordered[there], ordered[here]
    loads, paid = np.zeros((width, len(table.limits))), np.zeros(width)
    owners = _hand_out(table, ordered, loads, paid, key)

    bounds = np.zeros(width + 1, np.int64)
    for owner in owners:
        bounds[owner + 1] += 1
    members = np.empty(len(hand) + width, np.int64)
    for batch in range(width):
        ends[batch] = bounds[batch]
        bounds[batch + 1] += bounds[batch] + 1
        members[bounds[batch + 1] - 1] = nothing
    for place in range(len(ordered)):
        members[ends[owners[place]]] = ordered[place]
        ends[owners[place]] += 1

    block = Block(members, bounds, loads, paid)
    placed = len(hand) - mend(table, block, max(effort * len(hand), _MEND * width), key, hand)
    level(table, block, effort * len(hand), key)
    place = 0
    for batch in range(width):
        for member in range(bounds[batch], bounds[batch + 1]):
            if members[member] != nothing:
                hand[place] = members[member]
                place += 1
        ends[batch] = place
    return placed


@helper
def _sorted_by_kind(hand: Ints, kinds: int) -> Ints:
    """A stable radix sort into a new array, which puts the dearest first. One pass for up to 1,024 kinds."""
    bits = 1
    while 1 << bits < kinds:
        bits += 1
    passes = (bits + 9) // 10
    digit = (bits + passes - 1) // passes
    mask = (1 << digit) - 1
    for shift in range(32, 32 + bits, digit):
        cursors = np.zeros(mask + 2, np.int64)
        for ticket in hand:
            cursors[(ticket >> shift & mask) + 1] += 1
        for value in range(mask + 1):
            cursors[value + 1] += cursors[value]
        ordered = np.empty(len(hand), np.int64)
        for ticket in hand:
            ordered[cursors[ticket >> shift & mask]] = ticket
            cursors[ticket >> shift & mask] += 1
        hand = ordered
    return hand


@helper
def _hand_out(table: Table, ordered: Ints, loads: Floats, paid: Floats, key: int) -> Ints:
    """Give each sample to the cheapest batch with room, or else to one that it overfills least. Return the owners.

    A tournament tree of `cost << _BATCH_BITS | batch` finds the cheapest with no branch to mispredict. A batch with no
    room for even the smallest sample is closed, and loses to every open one.
    """
    sizes, costs, limits, nothing = table
    width, total = len(paid), 0.0
    for ticket in ordered:
        total += costs[ticket >> 32]
    nearly_full = np.zeros(len(limits))
    for column in range(len(limits)):
        smallest = limits[column]
        for ticket in ordered:
            smallest = min(smallest, sizes[ticket >> 32, column])
        nearly_full[column] = limits[column] - smallest
    scale = 2.0 ** (61 - _BATCH_BITS) / total
    tree = np.zeros(2 * width, np.int64)
    owners = np.empty(len(ordered), np.int64)
    for place in range(width):  # one sample each, in a random order so that a batch's number says nothing about it
        there = draw(key + 1, place, place + 1)
        owners[place] = owners[there]
        owners[there] = place

    for place in range(len(ordered)):
        kind = ordered[place] >> 32
        if place < width:
            batch = owners[place]
        else:
            batch = tree[1] & (1 << _BATCH_BITS) - 1
            if excess(table, loads, batch, kind, nothing):
                batch = _with_room(table, loads, paid, kind, batch, draw(key + 2, place, width))
        owners[place] = batch
        paid[batch] += costs[kind]
        closed = False
        for column in range(len(limits)):
            loads[batch, column] += sizes[kind, column]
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
def _with_room(table: Table, loads: Floats, paid: Floats, kind: int, best: int, batch: int) -> int:
    """Of `best` and the batches after `batch`, the cheapest of those that `kind` overfills least."""
    least = excess(table, loads, best, kind, table.nothing)
    for _ in range(min(len(paid), _SCAN)):
        batch = batch + 1 if batch + 1 < len(paid) else 0
        over = excess(table, loads, batch, kind, table.nothing)
        if over < least or (over == least and paid[batch] < paid[best]):
            best, least = batch, over
    return best
