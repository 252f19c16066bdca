"""Improve a block of packed batches by swapping samples between pairs of them.

Batch b holds the tickets `members[bounds[b]:bounds[b + 1]]`, occupies `loads[b]` and costs `paid[b]`. `effort` is the
number of swaps that may be looked at, which keeps the time linear where little can be gained.
"""

import numpy as np

from evenbatch.planning._kernel import Floats, Ints, inline, kernel
from evenbatch.planning._random import draw

_CANDIDATES = 32  # samples of each batch that a trade looks at
_PARTNERS = 64
_LEVEL = 2e-4  # costs that differ by less than this fraction count as equal


@inline
def excess(loads: Floats, batch: int, sizes: Floats, gained: int, lost: int, limits: Floats) -> float:
    """How far over its limits a batch would be, as a fraction, if it gained one kind and lost another."""
    over = 0.0
    for column in range(len(limits)):
        over += max(loads[batch, column] + sizes[gained, column] - sizes[lost, column] - limits[column], 0.0)
    return over


@inline
def fits(loads: Floats, batch: int, sizes: Floats, gained: int, lost: int, limits: Floats) -> bool:
    return excess(loads, batch, sizes, gained, lost, limits) == 0


@kernel
def mend(
    members: Ints,
    bounds: Ints,
    loads: Floats,
    paid: Floats,
    sizes: Floats,
    costs: Floats,
    limits: Floats,
    effort: int,
    key: int,
    hand: Ints,
) -> int:
    """Bring every batch within its limits. Samples that have to go are put at the end of `hand`, and counted."""
    width, nothing = len(paid), len(costs) - 1
    evicted = 0
    last_round = False
    while True:
        gained = False
        for batch in range(width):
            other = draw(key, effort + batch, width)
            for _ in range(min(width, _PARTNERS)):
                if fits(loads, batch, sizes, nothing, nothing, limits) or effort < (
                    -len(hand) * 8 if last_round else 0
                ):
                    break
                other = other + 1 if other + 1 < width else 0
                if other != batch and _has_room(loads, batch, other, limits):
                    looked, swapped = _trade(
                        members, bounds, loads, paid, sizes, costs, limits, batch, other, True, effort
                    )
                    effort -= looked
                    gained |= swapped
            if last_round and not fits(loads, batch, sizes, nothing, nothing, limits):
                evicted = _evict(
                    members[bounds[batch] : bounds[batch + 1]], loads, paid, sizes, costs, limits, batch, hand, evicted
                )
        if last_round:
            return evicted
        last_round = not gained


@kernel
def level(
    members: Ints,
    bounds: Ints,
    loads: Floats,
    paid: Floats,
    sizes: Floats,
    costs: Floats,
    limits: Floats,
    effort: int,
    key: int,
) -> None:
    """Trade between batches that are dearer than the mean and cheaper ones, within the limits."""
    width = len(paid)
    mean = paid.sum() / width
    gained = True
    while gained:
        gained = False
        for batch in range(width):
            other = draw(key, effort + batch, width)
            for _ in range(min(width, _PARTNERS)):
                if paid[batch] < mean * (1 + _LEVEL) or effort < 0:
                    break
                other = other + 1 if other + 1 < width else 0
                if paid[other] < mean:
                    looked, swapped = _trade(
                        members, bounds, loads, paid, sizes, costs, limits, batch, other, False, effort
                    )
                    effort -= looked
                    gained |= swapped


@inline
def _has_room(loads: Floats, batch: int, other: int, limits: Floats) -> bool:
    """Whether `other` has room in a column where `batch` is over."""
    room = False
    for column in range(len(limits)):
        room |= loads[other, column] < limits[column] < loads[batch, column]
    return room


@kernel
def _trade(
    members: Ints,
    bounds: Ints,
    loads: Floats,
    paid: Floats,
    sizes: Floats,
    costs: Floats,
    limits: Floats,
    giver: int,
    taker: int,
    mending: bool,
    salt: int,
) -> tuple[int, bool]:
    """Make the swap that most lowers two batches' excess or, if not `mending`, the gap between their costs.

    Returns the swaps looked at, and whether one was made. The search ends early at a swap that is good enough.
    """
    nothing = len(costs) - 1
    gap = paid[giver] - paid[taker]
    if mending:
        best = excess(loads, giver, sizes, nothing, nothing, limits) + excess(
            loads, taker, sizes, nothing, nothing, limits
        )
        best, enough = best * (1 - 1e-9), 0.0
    else:
        best, enough = gap - paid[giver] * _LEVEL / 2, paid[giver] * _LEVEL
    give_stride = (bounds[giver + 1] - bounds[giver] - 1) // _CANDIDATES + 1
    take_stride = (bounds[taker + 1] - bounds[taker] - 1) // _CANDIDATES + 1
    given = taken = -1
    looked = 8
    for give in range(bounds[giver + 1] - 1 - salt % give_stride, bounds[giver] - 1, -give_stride):
        out = members[give] >> 32
        for take in range(bounds[taker + 1] - 1 - salt % take_stride, bounds[taker] - 1, -take_stride):
            back = members[take] >> 32
            looked += 1
            if mending:
                score = excess(loads, giver, sizes, back, out, limits) + excess(loads, taker, sizes, out, back, limits)
                if score < best:
                    best, given, taken = score, give, take
            else:
                score = abs(gap - 2 * (costs[out] - costs[back]))
                if (
                    score < best
                    and fits(loads, giver, sizes, back, out, limits)
                    and fits(loads, taker, sizes, out, back, limits)
                ):
                    best, given, taken = score, give, take
        if best <= enough:
            break
    if given < 0:
        return looked, False

    out, back = members[given] >> 32, members[taken] >> 32
    members[given], members[taken] = members[taken], members[given]
    paid[giver] -= costs[out] - costs[back]
    paid[taker] += costs[out] - costs[back]
    for column in range(len(limits)):
        loads[giver, column] -= sizes[out, column] - sizes[back, column]
        loads[taker, column] += sizes[out, column] - sizes[back, column]
    return looked, True


@kernel
def _evict(
    held: Ints,
    loads: Floats,
    paid: Floats,
    sizes: Floats,
    costs: Floats,
    limits: Floats,
    batch: int,
    hand: Ints,
    evicted: int,
) -> int:
    """Load a batch again from its first sample on, and move those that do not fit to the end of `hand`."""
    nothing = len(costs) - 1
    paid[batch] = 0.0
    for column in range(len(limits)):
        loads[batch, column] = 0.0
    for place in range(len(held)):
        kind = held[place] >> 32
        if fits(loads, batch, sizes, kind, nothing, limits):
            paid[batch] += costs[kind]
            for column in range(len(limits)):
                loads[batch, column] += sizes[kind, column]
        else:
            evicted += 1
            hand[len(hand) - evicted] = held[place]
            held[place] = nothing << 32
    return evicted
