"""Fix the number of packed batches with no seed, then partition each epoch's shuffle into that many.

A reference packing, which uses no seed, shows that the number can be reached. Where the fit is too tight to partition
a fresh shuffle, the epoch reshuffles the reference packing instead. A batch is never added.
"""

import numpy as np

from evenbatch._support.random import key_of
from evenbatch._support.types import Ints
from evenbatch.planning._items import refill, shuffled
from evenbatch.planning._size_classes import SizeClasses
from evenbatch.planning.packed._instance import instance_of
from evenbatch.planning.packed._local_search import balanced
from evenbatch.planning.packed._outliers import fill_outlier_batches, outlier_classes
from evenbatch.planning.packed._partition import partition
from evenbatch.planning.packed._reference import Packing, reference_packing
from evenbatch.planning.packed._reshuffle import split, swap_neighbours

_FIXED_KEY = key_of("fixed")
_SWAPS = 500_000  # that a search looks at in all, so small plans get a longer search for each sample
_ROOMS = (0.005, 0.009)  # spare batches, as a share, that are tried before a search for the fewest
_FEW = 1000  # samples, for which another attempt takes next to no time


class PackedLayout:
    """`wanted` is the number of batches to plan for. `batches` makes that many, or any more up to one a sample."""

    def __init__(self, classes: SizeClasses, slots: int, shuffle: bool, samples_in_all: int = 0) -> None:
        """`samples_in_all` is given where this is one of many layouts, which share the time for searching."""
        self._classes, self._slots, self._shuffle = classes, slots, shuffle
        self._instance, self._samples = instance_of(classes), len(classes.codes)
        self._others = max(samples_in_all - self._samples, 0)
        self._attempts = 4 if shuffle and self._samples + self._others <= _FEW else 1
        sizes = self._instance.sizes[:-1, :-1]
        bounds = np.array([(column * classes.counts).sum() for column in sizes.T]) / self._instance.limits
        self._tightest, self._bound = int(bounds.argmax()), float(bounds.max())
        # A fair draw needs a little room: under 1%, less for batches of many samples, and only in whole steps.
        roomy = shuffle and np.ptp(sizes[:, self._tightest]) > 0
        spare = min(_ROOMS[-1], 0.03 * self._bound / self._samples) if roomy else 0.0

        def with_room(batches: float) -> int:
            return min(int(batches * (1 + spare)), self._samples) // slots * slots

        least = max(1, int(np.ceil(self._bound * (1 - 1e-12))))
        enough = min(max(-(-least // slots) * slots, with_room(self._bound)), self._samples)
        with_more = {min(int(self._bound * (1 + room)), self._samples) // slots * slots for room in _ROOMS}
        roomier = sorted(count for count in with_more if count > enough)
        self._reference = reference_packing(
            self._instance, classes, enough, roomier, not shuffle, self._fixed_partition
        )
        fewest = self._reference.count
        self.wanted = max(fewest, with_room(fewest if self._reference.needs_room and fewest > enough else self._bound))

    def batches(self, count: int, key: int) -> tuple[Ints, Ints]:
        """Return the items and offsets of exactly `count` batches."""
        for attempt in range(self._attempts):
            loose, attempt_key = self._shuffle and attempt < 3, key_of(key, attempt)
            if packing := self._partition(shuffled(self._classes, attempt_key), count, loose, attempt_key):
                return packing
        if self._shuffle:
            items, offsets = self._reference.varied(count, key)
            refill(items, self._classes, key, self._reference.groups)
            swap_neighbours(self._instance, self._tightest, items, offsets, key)
        else:
            items, offsets = self.reference()
        return items, split(self._classes, items, offsets, count)

    def batches_around_outliers(self, count: int, key: int) -> tuple[Ints, Ints] | None:
        """The same, but the costliest samples have a fair draw beside them. None if there are no such, or no room."""
        if not (classes := outlier_classes(self._instance, self._classes.counts, self._tightest, count)):
            return None
        load = self._bound * self._instance.limits[self._tightest] / count
        items, offsets = fill_outlier_batches(
            self._instance, shuffled(self._classes, key), classes, self._tightest, load
        )
        first, rest, batches = items[: offsets[-1]], items[offsets[-1] :], count + 1 - len(offsets)
        if len(rest) < batches or not (packing := self._partition(rest, batches, True, key)):
            return None
        first, offsets = self.balanced(first, offsets, self._slots, effort=30)
        return np.append(first, rest), np.append(offsets[:-1], packing[1] + len(first))

    def balanced(self, items: Ints, offsets: Ints, width: int, effort: int) -> tuple[Ints, Ints]:
        return balanced(self._instance, items, offsets, width, effort)

    def reference(self) -> tuple[Ints, Ints]:
        """Return the items and offsets of the packing that fixed the number."""
        items, offsets = self._reference.expand()
        refill(items, self._classes, None, self._reference.groups)
        return items, offsets

    def _fixed_partition(self, count: int) -> Packing | None:
        packing = self._partition(shuffled(self._classes, _FIXED_KEY), count, False, _FIXED_KEY)
        return packing and Packing(*packing)

    def _partition(self, items: Ints, count: int, loose: bool, key: int) -> tuple[Ints, Ints] | None:
        effort = min(max(4, _SWAPS // (len(items) + self._others)), 100)
        offsets = partition(self._instance, items, self._tightest, count, self._slots, effort, loose, key)
        return None if offsets is None else (items, offsets)
