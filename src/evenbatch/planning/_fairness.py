"""Group batches into steps, so that the ranks are level and each step is like a random draw from the data.

The two aims pull against each other. Taking the batches in order of cost gives *level* steps, but batches of like cost
tend to hold samples of like size. So some of the level steps are put into *pools*, and a pool's batches are dealt out
again, one from each range of sizes to every step. That is stratified sampling. A step of a pool may then take as long
as the pool's costliest batch, so `choose_pools` picks the steps that gain the most fairness for the waiting that we
allow. The fairest steps are one pool of all, and the fastest are no pool. Each takes a few sorts of the batches.

An epoch deals a pool with every rank's batches in view (`RankedBatches`). A stream's rank sees only its own, and takes
its part of the same deal (`_stream_order.py`).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from evenbatch._support.random import key_of, permutation, uniform
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._sorting import ascending, order_of
from evenbatch.planning._stats import unfairness_of

FAIRNESS_MAY_COST = 0.03  # of step efficiency
GOLDEN = (5**0.5 - 1) / 2  # Its multiples are evenly spread, however few are taken.
_MARGIN = 0.004  # of step efficiency, which the pools leave unspent
_FAIR = 1.25  # Steps this unfair cannot be told from a shuffle's.
_POOL_SHARES = (0.85, 0.15)  # of the waiting. The second pool takes steps too cheap to wait for the first's.
_CANDIDATES = 12  # for a pool's costliest step
_BIT_REVERSED = np.array([0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15])  # each 2, 4 or 8 are evenly spread


def choose_pools(peaks: Floats, times: Floats, means: Floats, efficiency: float, least: float) -> list[Ints]:
    """Return pools of level steps, which keep the `least` efficiency however they are dealt.

    Args:
        peaks: The cost of each level step's costliest batch, from the largest down.
        times: How long the mean turn of each step takes.
        means: Each step's mean size, in standard deviations from the mean.
        efficiency: That of the level steps.
        least: The efficiency to keep.
    """
    waiting = times.sum() * max(efficiency / max(least + _MARGIN, 1e-9) - 1, 0)
    pools, free = [], np.arange(len(times))
    for share in _POOL_SHARES:
        chosen = _best_pool(peaks[free], times[free], means[free], waiting * share)
        if len(chosen):
            pools.append(free[chosen])
            free = np.delete(free, chosen)
    return pools


def _best_pool(peaks: Floats, times: Floats, means: Floats, waiting: float) -> Ints:
    """A knapsack problem, solved greedily for a few choices of the pool's costliest step.

    A step gains the square of its mean's distance from the pool's, and a constant for holding all sizes at once.
    """
    gains = means * means + 1
    best, best_gain = np.empty(0, np.int64), 0.0
    for first in sorted({int(len(times) * (candidate / _CANDIDATES) ** 2) for candidate in range(_CANDIDATES)}):
        waits = peaks[first : first + 1] - times[first:]
        by_value = ascending(waits / gains[first:])
        affordable = np.searchsorted(np.cumsum(waits[by_value]), waiting, side="right")
        pool = first + by_value[:affordable]
        gain = gains[pool].sum() - means[pool].sum() ** 2 / max(len(pool), 1)
        if gain > best_gain:
            best, best_gain = pool, gain
    return np.sort(best)


@dataclass(frozen=True, eq=False)
class Grouping:
    """One way to group `RankedBatches`, whose arrays it shares. Each of its measures is taken once."""

    places: Ints  # of the batches, with a sorted row for each step
    costs: Floats
    counts: Floats
    deviations: Floats
    ranks: int

    @cached_property
    def turn_costs(self) -> Floats:
        """Of shape (steps, turns). A row is in order of cost, so a turn takes as long as its first batch."""
        return self.costs[self.places[:, :: self.ranks]]

    @cached_property
    def efficiency(self) -> float:
        """The step efficiency, if padding counts as useful."""
        time = self.turn_costs.sum() * self.ranks
        return float(self.costs.sum() / time) if time else 1.0

    @cached_property
    def means(self) -> Floats:
        """For each column, each step's mean size, in standard deviations from the mean."""
        counts = np.maximum(self.counts[self.places].sum(axis=1), 1)
        return self.deviations.take(self.places, axis=1).sum(axis=2) / counts

    @cached_property
    def unfairness(self) -> Floats:
        return np.array([unfairness_of(means, float(self.counts.sum()), 1.0) for means in self.means])

    @property
    def is_fair(self) -> bool:
        return bool(self.unfairness.max(initial=0) <= _FAIR)


@dataclass(frozen=True, eq=False)
class RankedBatches:
    """Batches, from the costliest down, and the ways to group them."""

    order: Ints  # each one's number as it was made
    costs: Floats
    counts: Floats  # of samples
    deviations: Floats  # (columns, batches): the sum of (size − mean size), in standard deviations
    slots: int
    ranks: int

    @classmethod
    def of(cls, costs: Floats, counts: Ints, deviations: Floats, slots: int, ranks: int) -> Self:
        order = ascending(-costs)
        return cls(order, costs[order], counts[order].astype(np.float64), deviations.take(order, axis=1), slots, ranks)

    @cached_property
    def level(self) -> Grouping:
        return self._grouping(np.arange(len(self.costs)).reshape(-1, self.slots))

    @cached_property
    def fairest(self) -> Grouping:
        """Nothing is gained by being more even than a shuffle, so level steps that are fair already are kept."""
        if self.slots == 1 or self.level.is_fair:
            return self.level
        return self._grouping(self._dealt(self.level.places.ravel()))

    def compromise(self, least_efficiency: float) -> Grouping:
        """The fairest grouping that we find with that efficiency, which the level steps must reach."""
        if self.fairest.efficiency >= least_efficiency:
            return self.fairest
        level = self.level
        peaks, times = level.turn_costs[:, 0], level.turn_costs.mean(axis=1)
        places = level.places.copy()
        for pool in choose_pools(peaks, times, level.means[self._least_fair], level.efficiency, least_efficiency):
            places[pool] = self._dealt(places[pool].ravel())
        return min(self._grouping(places), level, key=lambda grouping: float(grouping.unfairness.max()))

    def shuffled(self, grouping: Grouping, key: int) -> Ints:
        """Return the batches' numbers in their final order."""
        if grouping.is_fair:
            step_order = permutation(len(grouping.places), key_of(key, "steps"))
        else:
            step_order = _stratified_order(grouping.means[grouping.unfairness.argmax()], key)
        return self.in_slots(grouping.places, step_order, key)

    def in_slots(self, places: Ints, step_order: Ints, key: int) -> Ints:
        """Return the batches' numbers, step by step. `places` has a sorted row for each step.

        A step's slots stay in order of cost, so each turn is level on any number of ranks. Mirroring them at random,
        in blocks of every size where that is possible, keeps that and spares any one rank all the costliest batches.
        """
        steps, slots = places.shape
        chance, in_order = uniform(steps, key_of(key, "slots"))[:, None], np.arange(slots)
        if slots.bit_count() == 1:
            mirrored = in_order ^ (chance * slots).astype(np.int64)
        else:
            mirrored = np.where(chance < 0.5, in_order, in_order[::-1])
        return self.order[places.ravel()[(step_order[:, None] * slots + mirrored).ravel()]]

    def _grouping(self, places: Ints) -> Grouping:
        return Grouping(places, self.costs, self.counts, self.deviations, self.ranks)

    @property
    def _least_fair(self) -> int:
        """The column in which the level steps are least fair."""
        return int(self.level.unfairness.argmax())

    def _dealt(self, pool: Ints) -> Ints:
        """Cut a pool into `slots` ranges of mean size, and make steps of the costliest of each, the next, and so on."""
        means = self.deviations[self._least_fair][pool] / np.maximum(self.counts[pool], 1)
        ranges = pool[ascending(means)].reshape(self.slots, -1)
        ranges.sort()
        steps = np.ascontiguousarray(ranges.T)
        steps.sort()
        return steps


def _stratified_order(means: Floats, key: int) -> Ints:
    """Order steps at random, but so that those in a row come from different ranges of mean size."""
    steps, strata = len(means), len(_BIT_REVERSED)
    shifts = (uniform(-(-steps // strata), key_of(key, "ranges")) * strata).astype(np.int64)
    ranges = (_BIT_REVERSED ^ shifts[:, None]).ravel()[:steps]
    quantiles = ranges + uniform(steps, key_of(key, "steps"))
    order = np.empty(steps, np.int64)
    order[order_of((quantiles * 2**24).astype(np.int64))] = ascending(means)
    return order
