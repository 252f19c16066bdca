"""Buckets: labels that a batch may not mix. Spread each bucket's batches evenly over the epoch.

The steps are made from pools, as in `_fairness.py`. But all the batches of a bucket tend to cost the same, so a pool
is a run of level steps of like cost, and every step is in one. A pool's batches are lined up by bucket and by size, and
dealt to its steps in rotation, which is systematic sampling. The steps of all pools are then interleaved.
"""

import numpy as np

from evenbatch._support.random import key_of, uniform
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._fairness import FAIRNESS_MAY_COST, GOLDEN, RankedBatches
from evenbatch.planning._sorting import ascending, order_of

_BISECTIONS = 10


def spread_buckets(ranked: RankedBatches, buckets: Ints, fair: bool | None, key: int) -> Ints:
    """Return the batches' numbers in their final order. `buckets` has the bucket of each, by its number."""
    steps, slots = ranked.level.places.shape
    starts = _pool_starts(ranked, fair)
    lengths = np.diff(starts, append=steps)
    step_pools = np.repeat(np.arange(len(starts)), lengths)
    pools = np.repeat(step_pools, slots)

    line = _lined_up(ranked, pools * (buckets.max() + 1) + buckets[ranked.order], lengths[pools])
    dealt_to = starts[pools] + np.arange(len(line)) % lengths[pools]
    places = line[order_of(dealt_to)].reshape(steps, slots)
    places.sort()

    # Neighbours in a pool's rotation hold the same buckets, so they go far apart. A pool's steps are evenly spaced.
    turns = (uniform(len(starts), key_of(key, "rotations"))[step_pools] + np.arange(steps) * GOLDEN) % 1
    in_pool = order_of(np.lexsort((turns, step_pools))) - starts[step_pools]
    phases = (uniform(1, key_of(key, "pools")) + step_pools * GOLDEN) % 1
    return ranked.in_slots(places, ascending((in_pool + phases) / lengths[step_pools]), key)


def _lined_up(ranked: RankedBatches, groups: Ints, rounds: Ints) -> Ints:
    """Order the batches by group, and then by size. Every other round of the deal is reversed, so no step leads."""
    means = ranked.deviations[0] / np.maximum(ranked.counts, 1) if len(ranked.deviations) else ranked.costs
    by_size = ascending(means)
    line = by_size[order_of(groups[by_size])]
    groups = groups[line]
    first, end = np.searchsorted(groups, groups), np.searchsorted(groups, groups, side="right")
    round_number, in_round = np.divmod(np.arange(len(line)) - first, rounds)
    round_start = first + round_number * rounds
    reversed_place = np.minimum(round_start + rounds, end) - 1 - in_round
    return line[np.where(round_number % 2, reversed_place, round_start + in_round)]


def _pool_starts(ranked: RankedBatches, fair: bool | None) -> Ints:
    """The first level step of each pool. Bisect for the widest range of cost that a pool can be allowed."""
    if fair or (fair is None and ranked.ranks == 1):
        return np.zeros(1, np.int64)
    peaks, cheapest = ranked.costs[:: ranked.slots], ranked.costs[ranked.slots - 1 :: ranked.slots]
    best = _runs_within(peaks, cheapest, 1e-6)
    if fair is False:
        return best
    times = ranked.level.turn_costs.mean(axis=1)
    efficiency = ranked.level.efficiency
    # What the buckets' part-full batches lose counts against the allowance, up to half of it.
    least_efficiency = min(1 - FAIRNESS_MAY_COST, efficiency - FAIRNESS_MAY_COST / 2)
    most_time = times.sum() * efficiency / max(least_efficiency, 1e-9)
    narrow, wide = 0.0, 2.0
    for _ in range(_BISECTIONS):
        width = (narrow + wide) / 2
        starts = _runs_within(peaks, cheapest, width)
        lengths = np.diff(starts, append=len(peaks))
        if np.where(lengths > 1, lengths * peaks[starts], times[starts]).sum() <= most_time:
            best, narrow = starts, width
        else:
            wide = width
    return best


def _runs_within(peaks: Floats, cheapest: Floats, width: float) -> Ints:
    """Cut the level steps greedily into runs whose batches' costs are within a fraction `width` of the first's."""
    ends = np.searchsorted(-cheapest, -peaks * (1 - width), side="right").tolist()
    starts = [0]
    while (end := max(ends[starts[-1]], starts[-1] + 1)) < len(ends):
        starts.append(end)
    return np.array(starts)
