"""Local search: improve a chunk of packed batches by swapping samples between pairs of them.

`effort` is the number of swaps that may be looked at, which keeps the time linear where little can be gained.
"""

from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import helper, in_place_kernel
from evenbatch._support.random import draw
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import blank, class_of
from evenbatch.planning.packed._instance import Instance, excess, excess_after_swap, replace

_CANDIDATES = 32  # samples of each batch that a search looks at
_PARTNERS = 64
_LEVEL = 2e-4  # costs that differ by less than this fraction count as equal

# The stages of a search. Each goes over the batches again and again, while that helps.
REPAIR = 0  # Swap, to bring batches within their limits.
EVICT = 1  # The same, but a batch that is still over then gives samples up. The room that leaves can save the next one.
BALANCE = 2  # Swap within the limits, between batches that are costlier than the mean and cheaper ones.


class Chunk(NamedTuple):
    """Batch b holds `members[bounds[b]:bounds[b + 1]]`. One is a vacancy: a swap with it is a move."""

    members: Ints
    bounds: Ints
    loads: Floats  # (batches, columns + 1), with the cost last


def balanced(instance: Instance, items: Ints, offsets: Ints, width: int, effort: int) -> tuple[Ints, Ints]:
    """Balance the costs within each `width` consecutive batches, none of them empty. `effort` is for each sample."""
    members = np.insert(items, offsets[1:], blank(instance.vacancy))
    bounds = offsets + np.arange(len(offsets))
    loads = np.add.reduceat(instance.sizes[class_of(members)], bounds[:-1])
    for first in range(0, len(loads), width):
        chunk = Chunk(members, bounds[first : first + width + 1], loads[first : first + width])
        _balance(instance, chunk, effort * int(chunk.bounds[-1] - chunk.bounds[0]), BALANCE)
    real = class_of(members) != instance.vacancy
    return members[real], np.append(0, np.cumsum(real)[bounds[1:] - 1])


@in_place_kernel
def _balance(instance: Instance, chunk: Chunk, effort: int, stage: int) -> None:
    search(instance, chunk, stage, effort, effort, chunk.members[:0])


@helper
def search(instance: Instance, chunk: Chunk, stage: int, effort: int, key: int, evicted: Ints) -> int:
    """Run one stage. Samples that have to go are put at the end of `evicted`. Return how much of it is left."""
    sizes, limits, vacancy = instance
    members, bounds, loads = chunk
    width, cost, left = len(loads), len(limits), len(evicted)
    mean = 0.0
    for batch in range(width):
        mean += loads[batch, cost] / width
    gained = True
    while gained:
        gained = False
        for batch in range(width):
            other = draw(key, effort + batch, width)
            for _ in range(min(width, _PARTNERS)):
                column, cap, over = cost, mean, loads[batch, cost] - mean * (1 + _LEVEL)
                for limited in range(cost if stage != BALANCE else 0):  # a repair takes the column that is most over
                    if limited == 0 or loads[batch, limited] - limits[limited] > over:
                        column, cap, over = limited, limits[limited], loads[batch, limited] - limits[limited]
                if over <= 0 or effort < 0:
                    break
                other = other + 1 if other + 1 < width else 0
                effort -= 1
                if loads[other, column] < cap:
                    looked = _swap(instance, chunk, batch, other, column, effort)
                    effort -= abs(looked)
                    gained |= looked > 0
            if stage != REPAIR and excess(instance, loads, batch, vacancy):
                for column in range(cost + 1):  # load it again, from its first sample on
                    loads[batch, column] = 0.0
                for place in range(bounds[batch], bounds[batch + 1]):
                    if excess(instance, loads, batch, class_of(members[place])):
                        left -= 1
                        evicted[left], members[place] = members[place], blank(vacancy)
                    replace(sizes, loads, batch, class_of(members[place]), vacancy)
    return left


@helper
def _swap(instance: Instance, chunk: Chunk, giver: int, taker: int, column: int, salt: int) -> int:
    """Move load in `column` from giver to taker, by the swap that most lowers their excess, or their gap in cost.

    Returns the swaps looked at, negated if none was made. The search ends early at a swap that is good enough. Giving
    away a batch's only sample never lowers either measure, so no batch is emptied.
    """
    sizes, limits, vacancy = instance
    members, bounds, loads = chunk
    gap, repairing = loads[giver, column] - loads[taker, column], column < len(limits)
    best, enough = gap - loads[giver, column] * _LEVEL / 2, loads[giver, column] * _LEVEL
    if repairing:
        best, enough = excess_after_swap(instance, loads, giver, taker, vacancy, vacancy), 0.0
    give_stride = (bounds[giver + 1] - bounds[giver] - 1) // _CANDIDATES + 1
    take_stride = (bounds[taker + 1] - bounds[taker] - 1) // _CANDIDATES + 1
    given = taken = -1
    looked, give, last = 8, bounds[giver + 1] - 1 - salt % give_stride, bounds[taker + 1] - 1 - salt % take_stride
    while give >= bounds[giver] and best > enough:
        out, take = class_of(members[give]), last
        while take >= bounds[taker]:
            back = class_of(members[take])
            new_gap = abs(gap - 2 * (sizes[out, column] - sizes[back, column]))
            if new_gap < (gap if repairing else best):
                over = excess_after_swap(instance, loads, giver, taker, out, back)
                if over < best if repairing else not over:
                    best, given, taken = over if repairing else new_gap, give, take
            looked += 1
            take -= take_stride
        give -= give_stride
    if given < 0:
        return -looked

    out, back = class_of(members[given]), class_of(members[taken])
    members[given], members[taken] = members[taken], members[given]
    replace(sizes, loads, giver, back, out)
    replace(sizes, loads, taker, out, back)
    return looked
