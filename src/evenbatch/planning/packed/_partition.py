"""Partition a shuffle into a given number of packed batches.

The shuffle is read a chunk of batches at a time, so every chunk is a fair draw. A chunk takes its share of the
`tightest` column. What does not fit stays in the shuffle, at the front of the next chunk.
"""

import numpy as np

from evenbatch._support.kernels import each, helper, kernel
from evenbatch._support.random import key_of
from evenbatch._support.types import Ints
from evenbatch.planning._items import class_of
from evenbatch.planning.packed._greedy_fill import fill_chunk
from evenbatch.planning.packed._instance import Instance

SHARD = 1 << 19  # samples that one thread partitions at a time
_CHUNK = 64  # batches that are filled together, at the least
_LOOKAHEAD = 32  # samples that a chunk may pass over in search of its last few


def partition(
    instance: Instance, items: Ints, tightest: int, count: int, slots: int, loose: bool, key: int
) -> Ints | None:
    """Reorder `items` into `count` batches, none empty, and return their offsets, or None if they do not fit.

    A single chunk holds the same samples in every epoch, so only filling it `loose` makes its batches differ.
    """
    if count == len(items):
        return np.arange(count + 1)
    chunk = -(-_CHUNK // slots) * slots
    chunks = max(1, count // chunk)
    shards = max(1, min(len(items) // SHARD, chunks // 16))  # never a function of the threads
    firsts = np.append(np.arange(shards) * chunks // shards * chunk, count)
    starts = np.array([0, len(items)]) if shards == 1 else _shard_starts(instance, items, tightest, firsts)
    effort = min(max(4, 20_000_000 // len(items)), 2000)  # small plans can afford a longer search
    offsets = np.zeros(count + 1, np.int64)

    def partition_shard(shard: int) -> bool:
        shuffle, ends = items[starts[shard] : starts[shard + 1]], offsets[firsts[shard] + 1 : firsts[shard + 1] + 1]
        fitted = _partition(instance, shuffle, ends, tightest, chunk, effort, loose and chunks == 1, key_of(key, shard))
        ends += starts[shard]
        return fitted

    # The first shard goes alone, because where it fails the others would only waste time.
    return offsets if partition_shard(0) and all(each(partition_shard, range(1, shards))) else None


@kernel
def _shard_starts(instance: Instance, items: Ints, tightest: int, firsts: Ints) -> Ints:
    """Cut the shuffle where each shard has its share of the `tightest` column, and a sample for each batch. Linear."""
    starts = np.zeros(len(firsts), np.int64)
    starts[-1] = len(items)
    total, load, place = _load(instance, items, tightest), 0.0, 0
    for shard in range(1, len(firsts) - 1):
        share = total * firsts[shard] / firsts[-1]
        soonest, latest = place + firsts[shard] - firsts[shard - 1], len(items) - (firsts[-1] - firsts[shard])
        while place < latest and (
            place < soonest or load + instance.sizes[class_of(items[place]), tightest] / 2 <= share
        ):
            load += instance.sizes[class_of(items[place]), tightest]
            place += 1
        starts[shard] = place
    return starts


@kernel
def _partition(
    instance: Instance, items: Ints, ends: Ints, tightest: int, chunk: int, effort: int, loose: bool, key: int
) -> bool:
    """Partition one shard. If its last chunk does not fit, fill it again with more and more of those before it."""
    batches, limit, left = len(ends), instance.limits[tightest], _load(instance, items, tightest)
    done = start = 0
    returned, last = 0.0, False
    while done < batches:
        last = last or batches - done < 2 * chunk
        width = batches - done if last else chunk
        pool = items[start : len(items) - (batches - done - width)]
        if not last:
            slack = (batches - done) * limit - left
            if slack < -limit * chunk / 8:
                return False
            # Run a little ahead, so that the last chunk, which can return nothing, has room to spare.
            share = (left + min(slack / 2, limit)) * chunk / (batches - done) + returned
            pool = pool[: _take(instance, pool, tightest, chunk, share)]

        placed = fill_chunk(instance, pool, ends[done : done + width], effort, loose, key + 4 * done)
        if last and placed < len(pool):
            if not done or width > 16 * chunk:
                return False
            done = max(0, done - width // chunk * chunk)
            start = ends[done - 1] if done else 0
            continue
        left -= _load(instance, pool[:placed], tightest)
        returned = _load(instance, pool[placed:], tightest)
        for batch in range(done, done + width):
            ends[batch] += start
        start += placed
        done += width
    return True


@helper
def _take(instance: Instance, shuffle: Ints, tightest: int, chunk: int, share: float) -> int:
    """Bring a chunk's samples to the front of `shuffle`, and count them: its share, and at least one a batch."""
    sizes, limits = instance.sizes, instance.limits
    load = np.zeros(len(limits))
    taken = 0
    for place in range(len(shuffle)):
        size_class = class_of(shuffle[place])
        wanted = load[tightest] + sizes[size_class, tightest] / 2 <= share
        for column in range(len(limits)):
            wanted &= load[column] + sizes[size_class, column] <= chunk * limits[column]
        if wanted or taken < chunk:
            for column in range(len(limits)):
                load[column] += sizes[size_class, column]
            shuffle[taken], shuffle[place] = shuffle[place], shuffle[taken]
            taken += 1
        elif place - taken >= _LOOKAHEAD:
            break
    return taken


@helper
def _load(instance: Instance, items: Ints, column: int) -> float:
    load = 0.0
    for item in items:
        load += instance.sizes[class_of(item), column]
    return load
