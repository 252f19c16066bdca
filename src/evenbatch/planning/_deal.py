"""Deal a shuffled stream of samples into a given number of packed batches.

The stream is taken a block of batches at a time, so every block is a fair draw. A block takes its share of the `lead`
column, the tightest one. What does not fit stays in the stream, at the front of the next block.
"""

import numpy as np

from evenbatch._support.kernels import each, helper, kernel
from evenbatch._support.random import key_of
from evenbatch._support.types import Ints
from evenbatch.planning._block import fill_block
from evenbatch.planning._trade import Table

SHARD = 1 << 19  # samples that one thread deals at a time
_BLOCK = 64  # batches that are dealt together, at the least
_LOOKAHEAD = 32  # samples that a block may pass over in search of its last few


def deal(table: Table, tickets: Ints, lead: int, count: int, slots: int, loose: bool, key: int) -> Ints | None:
    """Reorder `tickets` into `count` batches, none empty, and return their offsets, or None if they do not fit.

    A single block holds the same samples in every epoch, so only dealing it `loose` makes its batches differ.
    """
    if count == len(tickets):
        return np.arange(count + 1)
    block = -(-_BLOCK // slots) * slots
    blocks = max(1, count // block)
    shards = max(1, min(len(tickets) // SHARD, blocks // 16))  # never a function of the threads
    firsts = np.append(np.arange(shards) * blocks // shards * block, count)
    starts = np.array([0, len(tickets)]) if shards == 1 else _shard_starts(table, tickets, lead, firsts)
    effort = min(max(4, 20_000_000 // len(tickets)), 2000)  # small plans can afford a longer search
    offsets = np.zeros(count + 1, np.int64)

    def deal_shard(shard: int) -> bool:
        stream, ends = tickets[starts[shard] : starts[shard + 1]], offsets[firsts[shard] + 1 : firsts[shard + 1] + 1]
        fitted = _deal(table, stream, ends, lead, block, effort, loose and blocks == 1, key_of(key, shard))
        ends += starts[shard]
        return fitted

    # The first shard goes alone, because where it fails the others would only waste time.
    return offsets if deal_shard(0) and all(each(deal_shard, range(1, shards))) else None


@kernel
def _shard_starts(table: Table, tickets: Ints, lead: int, firsts: Ints) -> Ints:
    """Cut the stream where each shard has its share of the `lead` column, and a sample for each batch. Linear."""
    starts = np.zeros(len(firsts), np.int64)
    starts[-1] = len(tickets)
    total, load, place = _load(table, tickets, lead), 0.0, 0
    for shard in range(1, len(firsts) - 1):
        share = total * firsts[shard] / firsts[-1]
        soonest, latest = place + firsts[shard] - firsts[shard - 1], len(tickets) - (firsts[-1] - firsts[shard])
        while place < latest and (place < soonest or load + table.sizes[tickets[place] >> 32, lead] / 2 <= share):
            load += table.sizes[tickets[place] >> 32, lead]
            place += 1
        starts[shard] = place
    return starts


@kernel
def _deal(table: Table, tickets: Ints, ends: Ints, lead: int, block: int, effort: int, loose: bool, key: int) -> bool:
    """Deal one shard. If its last block does not fit, deal it again with more and more of those before it."""
    batches, limit, left = len(ends), table.limits[lead], _load(table, tickets, lead)
    done = start = 0
    returned, last = 0.0, False
    while done < batches:
        last = last or batches - done < 2 * block
        width = batches - done if last else block
        hand = tickets[start : len(tickets) - (batches - done - width)]
        if not last:
            slack = (batches - done) * limit - left
            if slack < -limit * block / 8:
                return False
            # Run a little ahead, so that the last block, which can return nothing, has room to spare.
            share = (left + min(slack / 2, limit)) * block / (batches - done) + returned
            hand = hand[: _take(table, hand, lead, block, share)]

        placed = fill_block(table, hand, ends[done : done + width], effort, loose, key + 4 * done)
        if last and placed < len(hand):
            if not done or width > 16 * block:
                return False
            done = max(0, done - width // block * block)
            start = ends[done - 1] if done else 0
            continue
        left -= _load(table, hand[:placed], lead)
        returned = _load(table, hand[placed:], lead)
        for batch in range(done, done + width):
            ends[batch] += start
        start += placed
        done += width
    return True


@helper
def _take(table: Table, stream: Ints, lead: int, block: int, share: float) -> int:
    """Bring a block's samples to the front of `stream`, and count them: its share, and at least one a batch."""
    sizes, limits = table.sizes, table.limits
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


@helper
def _load(table: Table, tickets: Ints, column: int) -> float:
    load = 0.0
    for ticket in tickets:
        load += table.sizes[ticket >> 32, column]
    return load
