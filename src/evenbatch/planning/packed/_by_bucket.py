"""Pack each bucket by itself. The batches that round the epoch up to whole steps go where they lower the cost most."""

import heapq
from dataclasses import replace

import numpy as np

from evenbatch._support.random import key_of
from evenbatch._support.types import Ints
from evenbatch.planning._items import class_of, index_of, item_of
from evenbatch.planning._size_classes import SizeClasses
from evenbatch.planning._sorting import order_of
from evenbatch.planning.packed._layout import PackedLayout


class PackedByBucket:
    """`wanted` is the number of batches to plan for. `batches` makes that many, or any more up to one a sample."""

    def __init__(self, classes: SizeClasses, shuffle: bool) -> None:
        self._members = _split(classes.buckets)  # each bucket's classes
        self._samples = _split(classes.buckets[classes.codes])
        local_codes = np.empty(len(classes.counts), np.int32)
        self._layouts, self._costs = [], []
        for members, samples in zip(self._members, self._samples, strict=True):
            local_codes[members] = np.arange(len(members))
            bucket = replace(
                classes,
                codes=local_codes[classes.codes[samples]],
                counts=classes.counts[members],
                sizes=classes.sizes[members],
                costs=classes.costs[members],
                buckets=classes.buckets[members],
            )
            self._layouts.append(PackedLayout(bucket, 1, shuffle, samples_in_all=len(classes.codes)))
            self._costs.append(float((bucket.costs.sum(axis=1) * bucket.counts).sum()))
        self.wanted = sum(layout.wanted for layout in self._layouts)

    def batches(self, count: int, key: int) -> tuple[Ints, Ints]:
        """Return the items and offsets of exactly `count` batches."""
        all_items, lengths = [], []
        for bucket, batches in enumerate(self._apportioned(count)):
            items, offsets = self._layouts[bucket].batches(batches, key_of(key, bucket))
            all_items.append(item_of(self._members[bucket][class_of(items)], self._samples[bucket][index_of(items)]))
            lengths.append(np.diff(offsets))
        return np.concatenate(all_items), np.append(0, np.cumsum(np.concatenate(lengths)))

    def _apportioned(self, count: int) -> list[int]:
        """Give each spare batch to the bucket whose batches then still cost the most, as D'Hondt's method does."""
        batches = [layout.wanted for layout in self._layouts]

        def claim(bucket: int) -> tuple[float, int]:
            full = batches[bucket] == len(self._samples[bucket])
            return np.inf if full else -self._costs[bucket] / (batches[bucket] + 1), bucket

        claims = sorted(map(claim, range(len(batches))))
        for _ in range(count - self.wanted):
            bucket = claims[0][1]
            batches[bucket] += 1
            heapq.heapreplace(claims, claim(bucket))
        return batches


def _split(buckets: Ints) -> list[Ints]:
    """The places that hold each bucket, in order."""
    order = order_of(buckets)
    return np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1)
