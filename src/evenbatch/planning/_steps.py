"""Group batches into steps, so that the ranks are level and each step is like a random draw from the data.

The two aims pull against each other. The most level steps hold batches of like cost, which tend to hold samples of like
size. The fairest take one batch from each range of sizes, whatever it costs. A compromise spreads only two pools of the
level steps in that way: those that gain most for what they cost. Each grouping takes a few sorts of the batches.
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
_UNSPENT = 0.004  # of that, by a compromise
_FAIR = 1.25  # Steps this unfair cannot be told from a shuffle's.
_POOLS = 12  # that a compromise chooses among
_RANGES = np.array([0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15])  # each 2, 4 or 8 are evenly spread


@dataclass(frozen=True, eq=False)
class Grouping:
    """One way to group the batches of `Steps`, whose arrays it shares. Each of its measures is taken once."""

    places: Ints  # of the batches, with a sorted row for each step
    paid: Floats
    counts: Floats
    drift: Floats

    @cached_property
    def efficiency(self) -> Floats:
        """On each number of ranks that could share the slots, so that the steps do not depend on which one does."""
        slots = self.places.shape[1]
        ranks = 2 + np.flatnonzero(slots % np.arange(2, slots + 1) == 0)
        by_slot = self.paid[self.places].sum(axis=0)
        return np.array([by_slot.sum() / (by_slot[::one].sum() * one) if by_slot[0] else 1.0 for one in ranks.tolist()])

    def reaches(self, efficiency: Floats) -> bool:
        return bool((self.efficiency >= efficiency).all())

    @cached_property
    def means(self) -> Floats:
        """For each column, each step's mean size, in standard deviations from the mean."""
        return self.drift.take(self.places, axis=1).sum(axis=2) / np.maximum(self.counts[self.places].sum(axis=1), 1)

    @cached_property
    def unfairness(self) -> Floats:
        return np.array([unfairness_of(means, float(self.counts.sum()), 1.0) for means in self.means])

    @property
    def is_fair(self) -> bool:
        return bool(self.unfairness.max(initial=0) <= _FAIR)


@dataclass(frozen=True, eq=False)
class Steps:
    """Batches, from the dearest down, and the ways to group them."""

    batches: Ints
    paid: Floats
    counts: Floats  # of samples
    drift: Floats  # (columns, batches): the sum of (size − mean size), in standard deviations
    slots: int

    @classmethod
    def of(cls, paid: Floats, counts: Ints, drift: Floats, slots: int) -> Self:
        order = ascending(-paid)
        return cls(order, paid[order], counts[order].astype(np.float64), drift.take(order, axis=1), slots)

    @cached_property
    def level(self) -> Grouping:
        return self._grouping(np.arange(len(self.paid)).reshape(-1, self.slots))

    @cached_property
    def fairest(self) -> Grouping:
        """Nothing is gained by being more even than a shuffle, so level steps that are fair already are kept."""
        if self.slots == 1 or self.level.is_fair:
            return self.level
        return self._grouping(self._spread(self.level.places.ravel()))

    def compromise(self, least: Floats) -> Grouping:
        """The fairest grouping that we find with an efficiency of at least `least`."""
        if self.fairest.reaches(least):
            return self.fairest
        spare = self.paid.sum() / self.slots / (least[-1] + _UNSPENT) - self.paid[:: self.slots].sum()
        for share in (1, 0.5, 0.1):
            places, free = self.level.places.copy(), np.ones(len(self.level.places), bool)
            for part in (0.85, 0.15):
                if len(pool := self._pool(np.flatnonzero(free), max(spare * share * part, 0))):
                    places[pool], free[pool] = self._spread(places[pool].ravel()), False
            if (grouping := self._grouping(places)).reaches(least):
                return min(grouping, self.level, key=lambda one: float(one.unfairness.max()))
        return self.level

    def shuffled(self, grouping: Grouping, key: int) -> Ints:
        """Return the batches in their final order.

        A step's slots stay in order of cost, so each turn is level on any number of ranks. Mirroring them at random,
        in blocks of every size where that is possible, keeps that and spares any one rank all the dearest batches.
        """
        steps, slots = grouping.places.shape
        if grouping.is_fair:
            order = permutation(steps, key_of(key, "steps"))
        else:
            order = _by_turns(grouping.means[grouping.unfairness.argmax()], key)
        chance, places = uniform(steps, key_of(key, "slots"))[:, None], np.arange(slots)
        if slots & (slots - 1):
            places = np.where(chance < 0.5, places, places[::-1])
        else:
            places = places ^ (chance * slots).astype(np.int64)
        return self.batches[grouping.places.ravel()[(order[:, None] * slots + places).ravel()]]

    def _grouping(self, places: Ints) -> Grouping:
        return Grouping(places, self.paid, self.counts, self.drift)

    @property
    def _least_fair(self) -> int:
        return int(self.level.unfairness.argmax())

    def _spread(self, places: Ints) -> Ints:
        """Cut batches into `slots` ranges of mean size, and make steps of the dearest of each, the next, and so on."""
        drift = self.drift[self._least_fair]
        ranges = places[ascending(drift[places] / np.maximum(self.counts[places], 1))].reshape(self.slots, -1)
        ranges.sort()
        steps = np.ascontiguousarray(ranges.T)
        steps.sort()
        return steps

    def _pool(self, steps: Ints, spare: float) -> Ints:
        """Choose some level `steps` to spread, within `spare` time. Each may then take as long as the dearest of them.

        That is a knapsack problem, solved greedily for a few choices of the dearest step. A step gains the square of
        its mean's distance, and a constant for holding all sizes at once.
        """
        times, means = self.paid[steps * self.slots], self.level.means[self._least_fair, steps]
        gains, best, most = means * means + 1, steps[:0], 0.0
        for dearest in sorted({int(len(steps) * (part / _POOLS) ** 2) for part in range(_POOLS) if len(steps)}):
            waits = times[dearest] - times[dearest:]
            order = ascending(waits / gains[dearest:])
            pool = dearest + order[: np.searchsorted(np.cumsum(waits[order]), spare, side="right")]
            if (gain := gains[pool].sum() - means[pool].sum() ** 2 / len(pool)) > most:
                best, most = pool, gain
        return steps[np.sort(best)]


def _by_turns(means: Floats, key: int) -> Ints:
    """Order steps at random, but so that those in a row come from different ranges of mean size."""
    steps = len(means)
    shifts = (uniform(-(-steps // len(_RANGES)), key_of(key, "ranges")) * len(_RANGES)).astype(np.int64)
    ranges = (_RANGES ^ shifts[:, None]).ravel()[:steps]
    order = np.empty(steps, np.int64)
    order[order_of(((ranges + uniform(steps, key_of(key, "steps"))) * 2**24).astype(np.int64))] = ascending(means)
    return order
