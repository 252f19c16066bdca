"""Partition a shuffle into a given number of packed batches.

The shuffle is read a chunk of batches at a time, so every chunk is a fair draw. A chunk takes its share of the
`tightest` column, is filled greedily, and is improved by local search. What does not fit stays in the shuffle, at the
front of the next chunk.
"""

from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import each, helper, in_place_kernel
from evenbatch._support.random import draw, key_of
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import class_of
from evenbatch.planning.packed._even_out import even_out
from evenbatch.planning.packed._greedy_fill import DIGIT, fill, sort_by_class
from evenbatch.planning.packed._instance import Instance
from evenbatch.planning.packed._local_search import BALANCE, EVICT, REPAIR, Chunk, search

_SHARD = 1 << 19  # samples that one thread partitions at a time
_RUNS = 4  # in a chunk, each with its share of every column
_CHUNK = 64  # batches that are filled together, at the least
_LOOKAHEAD = 32  # samples that a chunk may pass over in search of its last few
_REPAIR = 2048  # swaps that the repair may look at, for each batch, however small the effort


class _Search(NamedTuple):
    tightest: int
    chunk: int  # batches
    repair: int  # swaps that the repair may look at, for each sample
    effort: int  # the same, for each later stage
    loose: bool  # each round of samples, one for each batch, is assigned in a random order
    key: int


def partition(
    instance: Instance, items: Ints, tightest: int, count: int, slots: int, effort: int, loose: bool, key: int
) -> Ints | None:
    """Reorder `items` into `count` batches, none empty, and return their offsets, or None if they do not fit.

    A single chunk holds the same samples in every epoch, so only filling it `loose` makes its batches differ.
    """
    if count == len(items):
        return np.arange(count + 1)
    chunk = -(-_CHUNK // slots) * slots
    chunks = max(1, count // chunk)
    if chunks > 1 and len(instance.limits) > 1:
        even_out(instance, items, chunks * _RUNS, key)
    shards = max(1, min(len(items) // _SHARD, chunks // 16))  # never a function of the threads
    firsts = np.append(np.arange(shards) * chunks // shards * chunk, count)
    starts = np.append(np.zeros(shards, np.int64), len(items))
    if shards > 1:
        _find_starts(instance, items, tightest, firsts, starts)
    offsets, columns = np.zeros(count + 1, np.int64), instance.sizes.shape[1]

    def partition_shard(shard: int) -> bool:
        shuffle, ends = items[starts[shard] : starts[shard + 1]], offsets[firsts[shard] + 1 : firsts[shard + 1] + 1]
        lengths = len(shuffle) + len(ends), len(ends) + 1, 2 * len(ends) + (1 << DIGIT) + 1, len(shuffle)
        members, bounds, *scratch = (np.empty(length, np.int64) for length in lengths)
        room = Chunk(members, bounds, np.empty((len(ends), columns)))
        settings = _Search(
            tightest, chunk, 16 * effort // (columns - 1) ** 2, effort, loose and chunks == 1, key_of(key, shard)
        )
        fitted = _partition(instance, shuffle, ends, settings, room, scratch[0], scratch[1], np.empty(columns))
        ends += starts[shard]
        return fitted

    # The first shard goes alone, because where it fails the others would only waste time.
    return offsets if partition_shard(0) and all(each(partition_shard, range(1, shards))) else None


@in_place_kernel
def _find_starts(instance: Instance, items: Ints, tightest: int, firsts: Ints, starts: Ints) -> None:
    """Cut the shuffle where each shard has its share of the `tightest` column, and a sample for each batch. Linear."""
    sizes = instance.sizes
    total, load, place = _load(sizes, items, tightest), 0.0, 0
    for shard in range(1, len(firsts) - 1):
        share = total * firsts[shard] / firsts[-1]
        soonest, latest = place + firsts[shard] - firsts[shard - 1], len(items) - (firsts[-1] - firsts[shard])
        while place < latest and (place < soonest or load + sizes[class_of(items[place]), tightest] / 2 <= share):
            load += sizes[class_of(items[place]), tightest]
            place += 1
        starts[shard] = place


@in_place_kernel
def _partition(
    instance: Instance,
    items: Ints,
    ends: Ints,
    settings: _Search,
    room: Chunk,
    counters: Ints,
    owners: Ints,
    sums: Floats,
) -> bool:
    """Partition one shard, working in the last four arguments.

    If the last chunk does not fit, it is filled again with more and more of those before it.
    """
    tightest, usual, repair, effort, loose, key = settings
    sizes, limits, vacancy = instance
    members, bounds, loads = room
    batches, limit, left = len(ends), limits[tightest], _load(sizes, items, tightest)
    done = start = 0
    returned, last = 0.0, False
    while done < batches:
        last = last or batches - done < 2 * usual
        width = batches - done if last else usual
        pool = items[start : len(items) - (batches - done - width)]
        if not last:
            slack = (batches - done) * limit - left
            if slack < -limit or returned > limit * usual / 8:
                return False
            # Run a little ahead, so that the last chunk, which can return nothing, has room to spare.
            share = (left + min(slack / 2, limit)) * usual / (batches - done) + returned
            pool = pool[: _take(instance, pool, tightest, usual, share, sums)]

        sort_by_class(pool, vacancy, owners, counters)
        for here in range(len(pool) * loose):
            there = here - draw(key, here, here % width + 1)
            pool[here], pool[there] = pool[there], pool[here]
        chunk, placed = Chunk(members, bounds, loads[:width]), len(pool)
        fill(instance, chunk, pool, owners, counters, sums, key + 4 * done)
        for stage in (REPAIR, EVICT, BALANCE):
            looks = (
                max(repair * len(pool), _REPAIR * width // len(limits) ** 2) if stage == REPAIR else effort * len(pool)
            )
            placed = search(instance, chunk, stage, looks, key + 4 * done, pool[:placed])
        place = start
        for batch in range(width):
            for member in range(bounds[batch], bounds[batch + 1]):
                if class_of(members[member]) != vacancy:
                    items[place] = members[member]
                    place += 1
            ends[done + batch] = place

        if last and placed < len(pool):
            if not done or width > 4 * usual or len(pool) - placed > 4 + width // 16:
                return False
            done = max(0, done - width // usual * usual)
            start = ends[done - 1] if done else 0
        else:
            left -= _load(sizes, pool[:placed], tightest)
            returned = _load(sizes, pool[placed:], tightest)
            start, done = place, done + width
    return True


@helper
def _take(instance: Instance, shuffle: Ints, tightest: int, width: int, share: float, load: Floats) -> int:
    """Bring a chunk's samples to the front of `shuffle`, and count them: its share, and at least one a batch."""
    sizes, limits, _ = instance
    for column in range(len(limits)):
        load[column] = 0.0
    taken = 0
    for place in range(len(shuffle)):
        size_class = class_of(shuffle[place])
        wanted = load[tightest] + sizes[size_class, tightest] / 2 <= share
        for column in range(len(limits)):
            wanted &= load[column] + sizes[size_class, column] <= width * limits[column]
        if wanted or taken < width:
            for column in range(len(limits)):
                load[column] += sizes[size_class, column]
            shuffle[taken], shuffle[place] = shuffle[place], shuffle[taken]
            taken += 1
        elif place - taken >= _LOOKAHEAD:
            break
    return taken


@helper
def _load(sizes: Floats, items: Ints, column: int) -> float:
    load = 0.0
    for place in range(len(items)):
        load += sizes[class_of(items[place]), column]
    return load
