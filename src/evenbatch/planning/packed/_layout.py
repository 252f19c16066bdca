"""Fix the number of packed batches with no seed, then partition each epoch's shuffle into that many.

A reference packing, which uses no seed, shows that the number can be reached. Where the fit is too tight to partition
a fresh shuffle, the epoch reshuffles the reference packing instead. A batch is never added.
"""

import math

import numpy as np

from evenbatch._support.random import key_of
from evenbatch._support.types import Ints
from evenbatch.planning._items import refill, shuffled
from evenbatch.planning._size_classes import SizeClasses
from evenbatch.planning.packed._bin_packing import Bins, fewest_bins
from evenbatch.planning.packed._instance import Instance
from evenbatch.planning.packed._partition import SHARD, partition
from evenbatch.planning.packed._reshuffle import reshuffle, split

_FIXED_KEY = key_of("fixed")
_ATTEMPTS = 4


class PackedLayout:
    """`wanted` is the number of batches to plan for. `batches` makes that many, or any more up to one a sample."""

    def __init__(self, classes: SizeClasses, slots: int, shuffle: bool) -> None:
        self._classes, self._slots, self._shuffle = classes, slots, shuffle
        self._samples = len(classes.codes)
        limited = np.isfinite(classes.limits)
        # Powers of two bring the limits near 1, so that columns can be compared and sums stay exact.
        scale = np.ldexp(1.0, -np.frexp(classes.limits[limited])[1])
        sizes, limits = classes.sizes[:, limited] * scale, classes.limits[limited] * scale
        with_vacancy = np.ascontiguousarray(np.vstack([sizes, np.zeros(len(limits))]))
        self._instance = Instance(with_vacancy, np.append(classes.costs.sum(axis=1), 0.0), limits, len(sizes))
        bounds = (sizes * classes.counts[:, None]).sum(axis=0) / limits
        self._tightest, bound = int(bounds.argmax()), float(bounds.max())
        self._varied = np.flatnonzero(np.ptp(sizes, axis=0))

        self._fewest, self._bins = self._fewest_found(max(1, math.ceil(bound * (1 - 1e-12))))
        self.wanted = self._fewest
        if shuffle and self._tightest in self._varied:
            # A fair draw needs a little room: under 1%, less for batches of many samples, and only in whole steps.
            spare = min(0.009, 0.03 * bound / self._samples)
            roomy = min(int((bound if self._bins else self._fewest) * (1 + spare)), self._samples)
            self.wanted = max(self._fewest, roomy // slots * slots)

    def batches(self, count: int, key: int) -> tuple[Ints, Ints]:
        """Return the items and offsets of exactly `count` batches."""
        for attempt in range(1 if self._samples > SHARD else _ATTEMPTS):
            found = self._partition(count, key_of(key, attempt), loose=self._shuffle and attempt < _ATTEMPTS - 1)
            if found:
                return found
        if self._shuffle:
            items, offsets = self._bins.loosened(count).expand() if self._bins else self._reference_partition()
            reshuffle(self._classes, self._instance, items, offsets, key)
        else:
            items, offsets = self.reference()
        return items, split(self._classes, items, offsets, count)

    def reference(self) -> tuple[Ints, Ints]:
        """Return the items and offsets of the packing that fixed the number."""
        if not self._bins:
            return self._reference_partition()
        items, offsets = self._bins.expand()
        refill(items, self._classes, None)
        return items, offsets

    def _fewest_found(self, least: int) -> tuple[int, Bins | None]:
        """The fewest batches that bin packing reaches, or a fixed shuffle's partition if several columns vary."""
        most, bins, limits = self._samples, None, self._instance.limits
        column = int(self._varied[0]) if len(self._varied) else self._tightest
        sizes = np.ascontiguousarray(self._instance.sizes[:-1, column])
        if len(self._varied) <= 1 and (np.diff(sizes) <= 0).all():
            first = self._instance.sizes[0]
            others = (np.arange(len(limits)) != column) & (first > 0)  # constant, so they only cap the count
            depth = int((limits[others] // first[others]).min(initial=most))
            enough = -(-least // self._slots) * self._slots
            bins = fewest_bins(sizes, self._classes.counts, limits[column], depth, enough)
            most = bins.count
            if not others.any() or most <= enough:
                return most, bins

        # Gallop up from the lower bound, then bisect, to within 0.2%.
        near = stride = max(1, least // 500)
        failed = least - 1
        while most - failed > near:
            trial = min(failed + stride, (failed + most) // 2)
            if self._partition(trial, _FIXED_KEY, loose=False):
                most, bins = trial, None
            else:
                failed, stride = trial, stride * 4
        return most, bins

    def _reference_partition(self) -> tuple[Ints, Ints]:
        found = self._partition(self._fewest, _FIXED_KEY, loose=False)
        assert found, "the same partition succeeded when the number was fixed"
        return found

    def _partition(self, count: int, key: int, loose: bool) -> tuple[Ints, Ints] | None:
        items = shuffled(self._classes, key)
        offsets = partition(self._instance, items, self._tightest, count, self._slots, loose, key)
        return None if offsets is None else (items, offsets)
