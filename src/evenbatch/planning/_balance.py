"""Decide which rank encodes each item, moving as little as will level them. It is the same on every rank.

A rank over the target sheds just enough. The shed items go, the costliest first, to the idlest rank, which makes room
if it must by shedding cheaper ones of its own. Last, whatever can go home again without raising the peak does.
"""

import heapq

import numpy as np

from evenbatch._support.kernels import helper, kernel
from evenbatch._support.types import Floats, Ints

_NOT_WORTH = 0.02  # of the busiest rank's time


def destinations(costs: Floats, counts: Ints) -> Ints:
    """Return each item's rank. `costs` has the first rank's `counts[0]` items, then the second's, and so on."""
    costs, bounds = np.array(costs, np.float64), np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    homes = np.repeat(np.arange(len(counts)), counts)
    loads = np.bincount(homes, costs, len(counts)).astype(np.float64)
    target, before = max(loads.mean(), costs.max(initial=0)) * (1 + _NOT_WORTH), loads.max()
    if before <= target:
        return homes
    places = _level(costs, bounds, homes, loads, target)
    return places if loads.max() < before * (1 - _NOT_WORTH / 4) else homes


@kernel
def _level(costs: Floats, bounds: Ints, homes: Ints, loads: Floats, target: float) -> Ints:
    """Update `loads`, and return each item's rank. A sort of each rank's items, and a heap step for each that moves."""
    order, places = np.empty(len(costs), np.int64), homes.copy()
    waiting = [(0.0, 0) for _ in range(0)]
    for rank in range(len(loads)):
        start, stop = bounds[rank], bounds[rank + 1]
        order[start:stop] = start + np.argsort(-costs[start:stop])
        _shed(costs, order[start:stop], places, loads, rank, target, np.inf, waiting)
    idlest = [(loads[rank], rank) for rank in range(len(loads))]
    heapq.heapify(idlest)

    while waiting:
        item = heapq.heappop(waiting)[1]
        while idlest[0][0] != loads[idlest[0][1]]:  # an entry from before that rank's load changed
            heapq.heappop(idlest)
        rank = idlest[0][1] if idlest[0][0] < loads[homes[item]] else int(homes[item])
        places[item] = rank
        loads[rank] += costs[item]
        _shed(costs, order[bounds[rank] : bounds[rank + 1]], places, loads, rank, target, costs[item], waiting)
        heapq.heappush(idlest, (loads[rank], rank))

    peak = loads.max()
    for place in range(len(order)):
        item = int(order[place])
        if places[item] != homes[item] and loads[homes[item]] + costs[item] <= peak:
            loads[places[item]] -= costs[item]
            loads[homes[item]] += costs[item]
            places[item] = homes[item]
    return places


@helper
def _shed(
    costs: Floats,
    resident: Ints,
    places: Ints,
    loads: Floats,
    rank: int,
    target: float,
    below: float,
    waiting: list[tuple[float, int]],
) -> None:
    """Shed `resident` items that cost less than `below`: each that the excess covers, then the cheapest left."""
    cheapest = -1
    for item in resident:
        if loads[rank] <= target:
            return
        if places[item] == rank and 0 < costs[item] < below:
            if costs[item] > loads[rank] - target:
                cheapest = item
            else:
                places[item], loads[rank] = -1, loads[rank] - costs[item]
                heapq.heappush(waiting, (-costs[item], item))
    if loads[rank] > target and cheapest >= 0:
        places[cheapest], loads[rank] = -1, loads[rank] - costs[cheapest]
        heapq.heappush(waiting, (-costs[cheapest], cheapest))
