"""Improve a block of packed batches by swapping samples between pairs of them.

`effort` is the number of swaps that may be looked at, which keeps the time linear where little can be gained.
"""

from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import helper
from evenbatch._support.random import draw
from evenbatch._support.types import Floats, Ints

_CANDIDATES = 32  # samples of each batch that a trade looks at
_PARTNERS = 64
_LEVEL = 2e-4  # costs that differ by less than this fraction count as equal
_MENDING, _LEVELLING = np.True_, np.False_  # a plain literal would compile a variant of its own


class Table(NamedTuple):
    """The kinds as packing sees them: only columns with a limit, and one more kind, `nothing`, of no size or cost."""

    sizes: Floats  # (kinds + 1, columns)
    costs: Floats  # (kinds + 1,)
    limits: Floats  # (columns,)
    nothing: int


class Block(NamedTuple):
    """Batch b holds `members[bounds[b]:bounds[b + 1]]`. One is a ticket for nothing: a swap with it is a move."""

    members: Ints
    bounds: Ints
    loads: Floats  # (batches, columns)
    paid: Floats  # (batches,)


@helper
def excess(table: Table, loads: Floats, batch: int, gained: int, lost: int) -> float:
    """How far over its limits a batch would be if it gained one kind and lost another."""
    sizes, limits = table.sizes, table.limits
    over: float = max(loads[batch, 0] + sizes[gained, 0] - sizes[lost, 0] - limits[0], 0.0)
    for column in range(1, len(limits)):  # usually there are no more, and the loop is never set up
        over += max(loads[batch, column] + sizes[gained, column] - sizes[lost, column] - limits[column], 0.0)
    return over


@helper
def replace(table: Table, loads: Floats, batch: int, gained: int, lost: int) -> None:
    for column in range(len(table.limits)):
        loads[batch, column] += table.sizes[gained, column] - table.sizes[lost, column]


@helper
def mend(table: Table, block: Block, effort: int, key: int, hand: Ints) -> int:
    """Bring every batch within its limits. Samples that have to go are put at the end of `hand`, and counted.

    They go in a last round, one batch at a time, so that the room they leave can save the next batch.
    """
    width, nothing = len(block.paid), table.nothing
    evicted = np.int64(0)
    last_round = False
    while True:
        gained = False
        for batch in range(width):
            other = draw(key, effort + batch, width)
            for _ in range(min(width, _PARTNERS)):
                if effort < 0 or not excess(table, block.loads, batch, nothing, nothing):
                    break
                other = other + 1 if other + 1 < width else 0
                if _has_room(table, block.loads, batch, other):
                    looked, swapped = _trade(table, block, batch, other, _MENDING, effort)
                    effort -= looked
                    gained |= swapped
            if last_round and excess(table, block.loads, batch, nothing, nothing):
                evicted += _evict(table, block, batch, hand[: len(hand) - evicted])
        if last_round:
            for batch in range(width):  # a trade may have passed some excess to a batch whose turn was over
                if excess(table, block.loads, batch, nothing, nothing):
                    evicted += _evict(table, block, batch, hand[: len(hand) - evicted])
            return evicted  # type: ignore[return-value]
        if not gained:
            last_round, effort = True, max(effort, 0) + 8 * len(hand)


@helper
def level(table: Table, block: Block, effort: int, key: int) -> None:
    """Trade between batches that are dearer than the mean and cheaper ones, within the limits."""
    paid, width = block.paid, len(block.paid)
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
                    looked, swapped = _trade(table, block, batch, other, _LEVELLING, effort)
                    effort -= looked
                    gained |= swapped


@helper
def _has_room(table: Table, loads: Floats, batch: int, other: int) -> bool:
    """Whether `other` has room in a column where `batch` is over."""
    room = False
    for column in range(len(table.limits)):
        room |= loads[other, column] < table.limits[column] < loads[batch, column]
    return room


@helper
def _trade(table: Table, block: Block, giver: int, taker: int, mending: np.bool_, salt: int) -> tuple[int, bool]:
    """Make the swap that most lowers two batches' excess or, if not `mending`, the gap between their costs.

    Returns the swaps looked at, and whether one was made. The search ends early at a swap that is good enough. Giving
    away a batch's only sample never lowers either measure, so no batch is emptied.
    """
    members, bounds, loads, paid = block
    costs, nothing = table.costs, table.nothing
    gap = paid[giver] - paid[taker]
    best, enough = gap - paid[giver] * _LEVEL / 2, paid[giver] * _LEVEL
    if mending:
        best = excess(table, loads, giver, nothing, nothing) + excess(table, loads, taker, nothing, nothing)
        enough = 0.0
    give_stride = (bounds[giver + 1] - bounds[giver] - 1) // _CANDIDATES + 1
    take_stride = (bounds[taker + 1] - bounds[taker] - 1) // _CANDIDATES + 1
    given = taken = -1
    looked = 8
    for give in range(bounds[giver + 1] - 1 - salt % give_stride, bounds[giver] - 1, -give_stride):
        out = members[give] >> 32
        for take in range(bounds[taker + 1] - 1 - salt % take_stride, bounds[taker] - 1, -take_stride):
            back = members[take] >> 32
            looked += 1
            new_gap = abs(gap - 2 * (costs[out] - costs[back]))
            if mending or new_gap < best:
                over = excess(table, loads, giver, back, out) + excess(table, loads, taker, out, back)
                if over < best if mending else not over:
                    best, given, taken = over if mending else new_gap, give, take
        if given >= 0 and best <= enough:
            break
    if given < 0:
        return looked, False

    out, back = members[given] >> 32, members[taken] >> 32
    members[given], members[taken] = members[taken], members[given]
    paid[giver] -= costs[out] - costs[back]
    paid[taker] += costs[out] - costs[back]
    replace(table, loads, giver, back, out)
    replace(table, loads, taker, out, back)
    return looked, True


@helper
def _evict(table: Table, block: Block, batch: int, hand: Ints) -> int:
    """Load a batch again from its first sample on. Move those that do not fit to the end of `hand`, and count them."""
    evicted = 0
    block.paid[batch] = 0.0
    for column in range(len(table.limits)):
        block.loads[batch, column] = 0.0
    for place in range(block.bounds[batch], block.bounds[batch + 1]):
        kind = block.members[place] >> 32
        if excess(table, block.loads, batch, kind, table.nothing):
            evicted += 1
            hand[len(hand) - evicted] = block.members[place]
            block.members[place] = table.nothing << 32
        else:
            block.paid[batch] += table.costs[kind]
            replace(table, block.loads, batch, kind, table.nothing)
    return evicted
