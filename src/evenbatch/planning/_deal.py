"""Deal a shuffled stream of samples into a given number of packed batches.

The stream is taken a block of batches at a time, so every block is a fair draw. Its samples are handed out from the
dearest down, each to the cheapest batch with room. Trades then mend what is over budget and level the costs. What still
does not fit stays in the stream, at the front of the next block.

`sizes` and `limits` hold only the columns that have a limit. `sizes` and `costs` end with a row for a kind of nothing.
"""

import numpy as np

from evenbatch.planning._kernel import Floats, Ints, inline, kernel
from evenbatch.planning._random import draw
from evenbatch.planning._trade import excess, fits, level, mend

_LOOKAHEAD = 32  # samples that a block may pass over in search of its last few
_SCAN = 64  # batches to search for room, when the cheapest has none
_BATCH_BITS = 22
_CLOSED = 1 << 62


@kernel
def deal(
    tickets: Ints,
    ends: Ints,
    sizes: Floats,
    costs: Floats,
    limits: Floats,
    lead: int,
    block: int,
    effort: int,
    key: int,
) -> bool:
    """Reorder `tickets` into `len(ends)` batches, none empty, or return False. About log(block) steps a sample.

    Each block takes its share of the `lead` column, the tightest one. If the last block does not fit, it is dealt again
    with more and more of those before it.
    """
    batches, left = len(ends), 0.0
    for ticket in tickets:
        left += sizes[ticket >> 32, lead]
    done = start = 0
    returned = 0.0
    while batches - done >= 2 * block:
        slack = (batches - done) * limits[lead] - left
        if slack < -limits[lead] * block / 8:
            return False
        # Run a little ahead, so that the last block, which can return nothing, has room to spare.
        share = (left + min(slack / 2, limits[lead])) * block / (batches - done) + returned
        stream = tickets[start : len(tickets) - (batches - done - block)]
        hand = stream[: _take(stream, sizes, limits, lead, block, share)]
        placed = _fill(hand, ends[done : done + block], sizes, costs, limits, effort, False, key + done)
        returned = 0.0
        for place in range(len(hand)):
            if place < placed:
                left -= sizes[hand[place] >> 32, lead]
            else:
                returned += sizes[hand[place] >> 32, lead]
        for batch in range(done, done + block):
            ends[batch] += start
        start += placed
        done += block

    loose = done == 0 and key % 2 == 1  # one block holds the same samples in every epoch, so deal it in a loose order
    while _fill(tickets[start:], ends[done:], sizes, costs, limits, effort, loose, key + done) < len(tickets) - start:
        if not done or batches - done > 16 * block:
            return False
        done = max(0, done - (batches - done) // block * block)
        start = ends[done - 1] if done else 0
    for batch in range(done, batches):
        ends[batch] += start
    return True


@kernel
def _take(stream: Ints, sizes: Floats, limits: Floats, lead: int, block: int, share: float) -> int:
    """Bring a block's samples to the front of `stream`, and count them: its share, and at least one a batch."""
    load = np.zeros(len(limits))
    taken = 0
    for place in range(len(stream)):
        kind = stream[place] >> 32
        wanted = load[lead] + sizes[kind, lead] / 2 <= share
        for column in range(len(limits)):
            wanted &= load[column] + sizes[kind, column] <= block * limits[column]
        if wanted or taken < block:
            for column in range(len(limits)):
                load[column] += sizes[kind, column]
            stream[taken], stream[place] = stream[place], stream[taken]
            taken += 1
        elif place - taken >= _LOOKAHEAD:
            break
    return taken


@kernel
def _fill(
    hand: Ints, ends: Ints, sizes: Floats, costs: Floats, limits: Floats, effort: int, loose: bool, key: int
) -> int:
    """Reorder `hand` into `len(ends)` batches, followed by the samples that do not fit. Return how many fit."""
    width, nothing = len(ends), (len(costs) - 1) << 32
    ordered = _sorted_by_kind(hand, len(costs))
    if loose:
        for here in range(len(ordered)):
            there = here - draw(key, here, here % width + 1)
            ordered[here], ordered[there] = ordered[there], ordered[here]
    loads, paid = np.zeros((width, len(limits))), np.zeros(width)
    owners = _hand_out(ordered, loads, paid, sizes, costs, limits, key)

    # Each batch also holds one ticket for nothing, so that a swap with it is a move.
    bounds = np.zeros(width + 1, np.int64)
    for owner in owners:
        bounds[owner + 1] += 1
    for batch in range(width):
        ends[batch] = bounds[batch]
        bounds[batch + 1] += bounds[batch] + 1
    members = np.full(bounds[width], nothing)
    for place in range(len(ordered)):
        members[ends[owners[place]]] = ordered[place]
        ends[owners[place]] += 1

    placed = len(hand) - mend(members, bounds, loads, paid, sizes, costs, limits, effort * len(hand), key, hand)
    level(members, bounds, loads, paid, sizes, costs, limits, effort * len(hand), key)
    place = 0
    for batch in range(width):
        for member in range(bounds[batch], bounds[batch + 1]):
            if members[member] != nothing:
                hand[place] = members[member]
                place += 1
        ends[batch] = place
    return placed


@kernel
def _sorted_by_kind(hand: Ints, kinds: int) -> Ints:
    """A stable radix sort, which puts the dearest first. One pass for up to 1,024 kinds."""
    bits = 1
    while 1 << bits < kinds:
        bits += 1
    passes = (bits + 9) // 10
    digit = (bits + passes - 1) // passes
    for shift in range(32, 32 + bits, digit):
        cursors = np.zeros((1 << digit) + 1, np.int64)
        for ticket in hand:
            cursors[(ticket >> shift & (1 << digit) - 1) + 1] += 1
        for value in range(1 << digit):
            cursors[value + 1] += cursors[value]
        ordered = np.empty(len(hand), np.int64)
        for ticket in hand:
            value = ticket >> shift & (1 << digit) - 1
            ordered[cursors[value]] = ticket
            cursors[value] += 1
        hand = ordered
    return hand


@kernel
def _hand_out(
    ordered: Ints, loads: Floats, paid: Floats, sizes: Floats, costs: Floats, limits: Floats, key: int
) -> Ints:
    """Give each sample to the cheapest batch with room, or else to one that it overfills least. Return the owners.

    A tournament tree of `cost << _BATCH_BITS | batch` finds the cheapest with no branch to mispredict.
    """
    width = len(paid)
    total = 0.0
    smallest = limits.copy()
    for ticket in ordered:
        total += costs[ticket >> 32]
        for column in range(len(limits)):
            smallest[column] = min(smallest[column], sizes[ticket >> 32, column])
    scale = 2.0**39 / total
    tree = np.full(2 * width, _CLOSED)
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
            if not fits(loads, batch, sizes, kind, len(costs) - 1, limits):
                batch = _with_room(loads, paid, sizes, kind, limits, batch, draw(key + 2, place, width))
        owners[place] = batch
        paid[batch] += costs[kind]
        full = False
        for column in range(len(limits)):
            loads[batch, column] += sizes[kind, column]
            full |= loads[batch, column] + smallest[column] > limits[column]
        entry = np.int64(paid[batch] * scale) << _BATCH_BITS | batch | (_CLOSED if full else 0)
        node = np.uint64(width + batch)
        while node > 1:
            tree[node] = entry
            entry = min(entry, tree[node ^ np.uint64(1)])
            node >>= np.uint64(1)
        tree[1] = entry
    return owners


@inline
def _with_room(loads: Floats, paid: Floats, sizes: Floats, kind: int, limits: Floats, best: int, batch: int) -> int:
    nothing = len(sizes) - 1
    least = excess(loads, best, sizes, kind, nothing, limits)
    for _ in range(min(len(paid), _SCAN)):
        batch = batch + 1 if batch + 1 < len(paid) else 0
        over = excess(loads, batch, sizes, kind, nothing, limits)
        if over < least or (over == least and paid[batch] < paid[best]):
            best, least = batch, over
    return best
