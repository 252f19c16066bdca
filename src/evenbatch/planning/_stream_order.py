"""Order one rank's own batches so that, with no communication, the ranks' steps are level and fair.

The method is that of `_fairness.py`. Every rank has as many batches, from like data, so level steps are those in which
all run their k-th costliest. To deal a pool, each rank sorts its batches of it by size, and begins at another point.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evenbatch._support.random import key_of
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._batches import Batcher
from evenbatch.planning._fairness import FAIRNESS_MAY_COST, GOLDEN, choose_pools
from evenbatch.planning._options import Options


def plan_one_rank(batcher: Batcher, options: Options, rank: int, key: int) -> tuple[Ints, Ints]:
    """Return the indices and offsets of a rank's batches, in order. `key` is the same on every rank."""
    batches = batcher.batches(key_of(key, rank) if options.shuffle else 0)
    ranked = batches.ranked
    if not options.shuffle:
        return batches.in_order(ranked.order)
    places = np.arange(len(ranked.order))
    if options.fair is not False and len(ranked.deviations):
        means = ranked.deviations[0] / np.maximum(ranked.counts, 1)
        pools = [places.copy()]
        if not options.fair and options.ranks > 1:  # only the main pool, since the ranks would disagree on a small one
            pools = choose_pools(ranked.costs, ranked.costs, _running_median(means), 1, 1 - FAIRNESS_MAY_COST)[:1]
        for pool in pools:
            by_size = pool[np.argsort(means[pool], kind="stable")]
            places[pool] = np.roll(by_size, rank * len(pool) // options.ranks)
    return batches.in_order(ranked.order[places[_low_discrepancy_order(len(places), key)]])


def _running_median(means: Floats) -> Floats:
    """What the other ranks probably have at each place. A step waits if any one rank puts it in its pool."""
    radius = min(len(means) // 16, 16)
    return np.median(sliding_window_view(np.pad(means, radius, "edge"), 2 * radius + 1), axis=1)


def _low_discrepancy_order(count: int, key: int) -> Ints:
    """A permutation in which any few neighbours are spread over the whole range."""
    start = key_of(key, "places") % 2**30 / 2**30
    return np.argsort(np.argsort((start + np.arange(count) * GOLDEN) % 1))
