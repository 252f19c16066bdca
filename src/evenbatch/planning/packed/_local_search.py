"""Local search: improve a chunk of packed batches by swapping samples between pairs of them.

`effort` is the number of swaps that may be looked at, which keeps the time linear where little can be gained.
"""

from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import helper
from evenbatch._support.random import draw
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import class_of, item_of
from evenbatch.planning.packed._instance import Instance, excess, replace

_CANDIDATES = 32  # samples of each batch that a search looks at
_PARTNERS = 64
_LEVEL = 2e-4  # costs that differ by less than this fraction count as equal
_REPAIRING, _BALANCING = np.True_, np.False_  # a plain literal would compile a variant of its own


class Chunk(NamedTuple):
    """Batch b holds `members[bounds[b]:bounds[b + 1]]`. One is a vacancy: a swap with it is a move."""

    members: Ints
    bounds: Ints
    loads: Floats  # (batches, columns)
    paid: Floats  # (batches,)


@helper
def repair(instance: Instance, chunk: Chunk, effort: int, key: int, items: Ints) -> int:
    """Bring every batch within its limits. Samples that have to go are put at the end of `items`, and counted.

    They go in a last round, one batch at a time, so that the room they leave can save the next batch.
    """
    width, vacancy = len(chunk.paid), instance.vacancy
    evicted = np.int64(0)
    last_round = False
    while True:
        gained = False
        for batch in range(width):
            other = draw(key, effort + batch, width)
            for _ in range(min(width, _PARTNERS)):
                if effort < 0 or not excess(instance, chunk.loads, batch, vacancy, vacancy):
                    break
                other = other + 1 if other + 1 < width else 0
                if _has_room(instance, chunk.loads, batch, other):
                    looked, swapped = _best_swap(instance, chunk, batch, other, _REPAIRING, effort)
                    effort -= looked
                    gained |= swapped
            if last_round and excess(instance, chunk.loads, batch, vacancy, vacancy):
                evicted += _evict(instance, chunk, batch, items[: len(items) - evicted])
        if last_round:
            for batch in range(width):  # a swap may have passed some excess to a batch whose turn was over
                if excess(instance, chunk.loads, batch, vacancy, vacancy):
                    evicted += _evict(instance, chunk, batch, items[: len(items) - evicted])
            return evicted  # type: ignore[return-value]
        if not gained:
            last_round, effort = True, max(effort, 0) + 8 * len(items)


@helper
def balance(instance: Instance, chunk: Chunk, effort: int, key: int) -> None:
    """Swap between batches that are dearer than the mean and cheaper ones, within the limits."""
    paid, width = chunk.paid, len(chunk.paid)
    mean = paid.sum() / width
    gained = True
    while gained:
        gained = False
        for batch in range(width):
            other = draw(key, effort + batch, width)
            for _ in range(min(width, _PARTNERS)):
                if effort < 0 or paid[batch] < mean * (1 + _LEVEL):
                    break
                other = other + 1 if other + 1 < width else 0
                if paid[other] < mean:
                    looked, swapped = _best_swap(instance, chunk, batch, other, _BALANCING, effort)
                    effort -= looked
                    gained |= swapped


@helper
def _has_room(instance: Instance, loads: Floats, batch: int, other: int) -> bool:
    """Whether `other` has room in a column where `batch` is over."""
    room = False
    for column in range(len(instance.limits)):
        room |= loads[other, column] < instance.limits[column] < loads[batch, column]
    return room


@helper
def _best_swap(
    instance: Instance, chunk: Chunk, giver: int, taker: int, repairing: np.bool_, salt: int
) -> tuple[int, bool]:
    """Make the swap that most lowers two batches' excess or, if not `repairing`, the gap between their costs.

    Returns the swaps looked at, and whether one was made. The search ends early at a swap that is good enough. Giving
    away a batch's only sample never lowers either measure, so no batch is emptied.
    """
    members, bounds, loads, paid = chunk
    costs, vacancy = instance.costs, instance.vacancy
    gap = paid[giver] - paid[taker]
    best, enough = gap - paid[giver] * _LEVEL / 2, paid[giver] * _LEVEL
    if repairing:
        best = excess(instance, loads, giver, vacancy, vacancy) + excess(instance, loads, taker, vacancy, vacancy)
        enough = 0.0
    give_stride = (bounds[giver + 1] - bounds[giver] - 1) // _CANDIDATES + 1
    take_stride = (bounds[taker + 1] - bounds[taker] - 1) // _CANDIDATES + 1
    given = taken = -1
    looked = 8
    for give in range(bounds[giver + 1] - 1 - salt % give_stride, bounds[giver] - 1, -give_stride):
        out = class_of(members[give])
        for take in range(bounds[taker + 1] - 1 - salt % take_stride, bounds[taker] - 1, -take_stride):
            back = class_of(members[take])
            looked += 1
            new_gap = abs(gap - 2 * (costs[out] - costs[back]))
            if repairing or new_gap < best:
                over = excess(instance, loads, giver, back, out) + excess(instance, loads, taker, out, back)
                if over < best if repairing else not over:
                    best, given, taken = over if repairing else new_gap, give, take
        if given >= 0 and best <= enough:
            break
    if given < 0:
        return looked, False

    out, back = class_of(members[given]), class_of(members[taken])
    members[given], members[taken] = members[taken], members[given]
    paid[giver] -= costs[out] - costs[back]
    paid[taker] += costs[out] - costs[back]
    replace(instance, loads, giver, back, out)
    replace(instance, loads, taker, out, back)
    return looked, True


@helper
def _evict(instance: Instance, chunk: Chunk, batch: int, items: Ints) -> int:
    """Load a batch again from its first sample on. Move those that do not fit to the end of `items`, and count them."""
    evicted = 0
    chunk.paid[batch] = 0.0
    for column in range(len(instance.limits)):
        chunk.loads[batch, column] = 0.0
    for place in range(chunk.bounds[batch], chunk.bounds[batch + 1]):
        size_class = class_of(chunk.members[place])
        if excess(instance, chunk.loads, batch, size_class, instance.vacancy):
            evicted += 1
            items[len(items) - evicted] = chunk.members[place]
            chunk.members[place] = item_of(instance.vacancy, 0)
        else:
            chunk.paid[batch] += instance.costs[size_class]
            replace(instance, chunk.loads, batch, size_class, instance.vacancy)
    return evicted
