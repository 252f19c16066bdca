"""Make the batches of whole steps: a layout's, then one for each sample that goes alone, then any empty ones."""

import math
from dataclasses import dataclass

import numpy as np

from evenbatch._support.types import Flags, Floats, Ints
from evenbatch.planning._fairness import RankedBatches
from evenbatch.planning._items import index_of, indices_in_order, totals
from evenbatch.planning._options import Options
from evenbatch.planning._problem import Problem
from evenbatch.planning._size_classes import SizeClasses, size_classes
from evenbatch.planning.packed._internal import PackedByBucket, PackedLayout
from evenbatch.planning.padded._internal import PaddedLayout

_Layout = PaddedLayout | PackedLayout | PackedByBucket


@dataclass(frozen=True, eq=False)
class Batches:
    items: Ints
    offsets: Ints
    ranked: RankedBatches  # their costs and sizes, for grouping
    samples: Ints | None  # the index of the sample that each item stands for, if some are left out or go alone

    def in_order(self, order: Ints) -> tuple[Ints, Ints]:
        """The samples' indices and the offsets of the batches, taken in `order`."""
        indices, offsets = indices_in_order(self.items, self.offsets, order)
        return indices if self.samples is None else self.samples[indices], offsets

    def first_samples(self) -> Ints:
        """A sample of each batch. An empty batch has that of the last one with any."""
        indices = index_of(self.items[np.minimum(self.offsets[:-1], len(self.items) - 1)])
        return indices if self.samples is None else self.samples[indices]


class Batcher:
    """For the samples that have not been `served`. Its items number those that fit, and then those that go alone."""

    def __init__(self, problem: Problem, served: Flags | None = None) -> None:
        self._problem, options = problem, problem.options
        self._alone, self._samples = alone_and_samples(problem, served)
        fitting = problem
        if self._samples is not None:
            fitting = problem.restricted_to(self._samples[: len(self._samples) - len(self._alone)])
        table, buckets = fitting.sizes, fitting.buckets

        self._layout: _Layout | None = None
        if len(table):
            self._classes = size_classes(table, problem.dimensions, options.max_samples, buckets)
            self._layout = _tightest_layout(self._classes, options, len(self._alone))
        self._fitting, self.count = len(table), 0
        self.needed = (self._layout.wanted if self._layout else 0) + len(self._alone)  # before rounding to whole steps
        self.make_at_least(self.needed)

    def make_at_least(self, batches: int) -> None:
        slots = self._problem.options.slots
        self.count = max(self.count, -(-batches // slots) * slots)
        self._laid_out = min(self.count - len(self._alone), self._fitting)

    def batches(self, key: int) -> Batches:
        return self._completed(*self.laid_out(self._laid_out, key))

    def laid_out(self, count: int, key: int) -> tuple[Ints, Ints]:
        """The items and offsets of the samples that fit, in exactly `count` batches."""
        return self._layout.batches(count, key) if self._layout else (np.empty(0, np.int64), np.zeros(1, np.int64))

    def batches_around_outliers(self, key: int) -> Batches | None:
        if not isinstance(self._layout, PackedLayout):
            return None
        packing = self._layout.batches_around_outliers(self._laid_out, key)
        return None if packing is None else self._completed(*packing)

    def with_level_turns(self, batches: Batches) -> Batches:
        """Search longer, among the packed batches that will run at once."""
        if not isinstance(self._layout, PackedLayout) or self._laid_out < self.count:
            return batches
        items, offsets = indices_in_order(batches.items, batches.offsets, batches.ranked.order, whole_items=True)
        return self._completed(*self._layout.balanced(items, offsets, batches.ranked.slots, effort=100))

    def _completed(self, items: Ints, offsets: Ints) -> Batches:
        """Add the batches of the samples that go alone, and then the empty ones."""
        options, alone = self._problem.options, len(self._alone)
        costs, deviations = self._measured(items, offsets) if self._layout else (np.empty(0), np.empty((0, 0)))
        if missing := self.count - len(costs):
            offsets = np.append(offsets, len(items) + np.minimum(np.arange(1, missing + 1), alone))
            items = np.append(items, len(items) + np.arange(alone))
            costs = np.concatenate([costs, self._problem.sample_costs(self._alone), np.zeros(missing - alone)])
            deviations = np.pad(deviations, ((0, 0), (0, missing)))
        ranked = RankedBatches.of(costs, np.diff(offsets), deviations, options.slots, options.ranks)
        return Batches(items, offsets, ranked, self._samples)

    def _measured(self, items: Ints, offsets: Ints) -> tuple[Floats, Floats]:
        """Each batch's cost, and the sum of its samples' standard scores in each column whose sizes vary."""
        classes, scores = self._classes, []
        for sizes in classes.sizes.T if self._problem.options.shuffle else ():
            if np.ptp(sizes):
                scaled, shares = sizes / sizes.max(), classes.counts / len(classes.codes)
                centred = scaled - (scaled * shares).sum()
                scores.append(centred / np.sqrt((centred * centred * shares).sum()))
        padded = np.append(classes.padded, np.zeros(len(scores), bool))
        sums = totals(items, offsets, np.column_stack([classes.costs, *scores]), padded)
        return sums[: len(classes.padded)].sum(axis=0) * classes.unit, sums[len(classes.padded) :]


def _layout(classes: SizeClasses, options: Options, shuffle: bool) -> _Layout:
    """Buckets of one size each need no packing, only cutting, which the padded layout does for all at once."""
    bucketed = classes.buckets.any()
    if classes.padded.any() or (bucketed and not classes.packed_sizes_vary):
        return PaddedLayout(classes, options.jitter, shuffle)
    return PackedByBucket(classes, shuffle) if bucketed else PackedLayout(classes, options.slots, shuffle)


def _tightest_layout(classes: SizeClasses, options: Options, alone: int) -> _Layout:
    """With several columns, a shuffle can happen to fit better. An unshuffled plan then takes a fixed one."""
    layout = _layout(classes, options, options.shuffle)
    if options.shuffle or len(classes.limits) == 1:
        return layout

    def steps(batches: float) -> int:
        return math.ceil((batches + alone) / options.slots)

    lower_bound = (classes.counts @ classes.sizes / classes.limits).max()
    if steps(layout.wanted) <= max(steps(lower_bound * (1 - 1e-9)), 1):
        return layout
    return min(layout, _layout(classes, options, True), key=lambda choice: steps(choice.wanted))


def alone_and_samples(problem: Problem, served: Flags | None) -> tuple[Ints, Ints | None]:
    """The samples that go alone, and all that are to be planned with those last, or None if that is all in order."""
    unfit = problem.unfit
    if unfit is None:
        return np.empty(0, np.int64), None if served is None else np.flatnonzero(~served)
    wanted = np.ones(len(unfit), bool) if served is None else ~served
    if problem.dropped is not None:
        wanted &= ~problem.dropped
    alone = np.flatnonzero(wanted & unfit)
    return alone, np.append(np.flatnonzero(wanted & ~unfit), alone)
