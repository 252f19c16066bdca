"""The reference packing: the fewest bins that we can find with no seed, by the method that suits the sizes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evenbatch._support.random import key_of, permutation
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._size_classes import SizeClasses
from evenbatch.planning.packed._bin_packing import Bins, fewest_bins
from evenbatch.planning.packed._cutting_stock import Patterns, by_patterns
from evenbatch.planning.packed._first_fit import FirstFit
from evenbatch.planning.packed._instance import Instance

_WORTH_PATTERNS = 1.015  # times the lower bound
_PARTITIONS = 5  # that a search may try


@dataclass(frozen=True, eq=False)
class Packing:
    """A packing that is already written out."""

    items: Ints
    offsets: Ints

    @property
    def count(self) -> int:
        return len(self.offsets) - 1

    def expand(self) -> tuple[Ints, Ints]:
        return self.items.copy(), self.offsets


@dataclass(frozen=True, eq=False)
class Reference:
    """The class of an item that it returns is a number in `groups`, for `refill` to choose a sample."""

    packing: Bins | Patterns | Packing
    groups: Ints | None = None  # of each size class, where classes that differ only in cost are packed as one
    first_fit: FirstFit | None = None

    @property
    def count(self) -> int:
        return self.packing.count

    @property
    def needs_room(self) -> bool:
        """Whether few samples can be exchanged in it, so that an epoch needs spare batches in order to differ."""
        return isinstance(self.packing, Packing)

    def expand(self) -> tuple[Ints, Ints]:
        return self.packing.expand()

    def varied(self, count: int, key: int) -> tuple[Ints, Ints]:
        """A packing into at most `count` bins that leaves room to exchange samples, or differs with `key`."""
        if isinstance(self.packing, Bins):
            return self.packing.loosened(count).expand()
        if self.first_fit:
            weights = self.first_fit.shares.max(axis=0)
            noise = permutation(len(weights), key_of(key, "noise")) / len(weights)
            for strength in (0.1, 0.02):
                if (other := Packing(*self.first_fit.packed(weights * (1 + strength * noise)))).count <= count:
                    return other.items, other.offsets
        return self.expand()


def reference_packing(
    instance: Instance,
    classes: SizeClasses,
    enough: int,
    roomier: list[int],
    thorough: bool,
    partition: Callable[[int], Packing | None],
) -> Reference:
    """Stop at `enough` bins. `partition` tries to put a fixed shuffle into a number of them.

    Where several columns vary, a search that need not be `thorough` also settles for one of the `roomier` numbers.
    """
    sizes, limits = instance.sizes[:-1, :-1], instance.limits
    varied = [column for column in range(len(limits)) if np.ptp(sizes[:, column])] or [0]
    if len(varied) == 1:
        others = (np.arange(len(limits)) != varied[0]) & (sizes[0] > 0)  # constant, so they only cap the count
        most = int((limits[others] // sizes[0, others]).min(initial=len(classes.codes)))
        best = _in_one_column(
            np.ascontiguousarray(sizes[:, varied[0]]), classes.counts, limits[varied[0]], most, enough
        )
        if not others.any():
            return best
    else:
        trials = [enough] if thorough else [enough, *roomier]
        partitioned = next(filter(None, map(partition, trials)), None)
        if partitioned and not thorough:
            return Reference(partitioned)
        first_fit = FirstFit(instance, classes.counts)
        weights = first_fit.shares.max(axis=0), first_fit.shares.sum(axis=0)
        packings = [Packing(*first_fit.packed(weight)) for weight in weights[: 1 + thorough]]
        if partitioned:
            packings.append(partitioned)
        best = Reference(min(packings, key=lambda packing: packing.count), first_fit=first_fit)

    # Greedy packing suits large samples, and a partition small ones. If that does better at all, bisect.
    failed, near = enough - (len(varied) == 1), max(1, enough // 500)
    for number in range(_PARTITIONS):
        if best.count <= enough or best.count - failed <= near:
            break
        trial = (failed + best.count) // 2 if number else min(best.count - near, (failed + 7 * best.count) // 8)
        if partitioned := partition(trial):
            best = Reference(partitioned, first_fit=best.first_fit)
        else:
            failed = trial if number else best.count
    return best


def _in_one_column(sizes: Floats, counts: Ints, limit: float, most: int, enough: int) -> Reference:
    groups = None
    if (np.diff(sizes) >= 0).any():
        negated, groups = np.unique(-sizes, return_inverse=True)
        sizes, counts = -negated, np.bincount(groups, counts).astype(np.int64)
    enough = max(enough, int(counts[sizes > limit / 2].sum()))  # no two of those share a bin
    bins = fewest_bins(sizes, counts, limit, most, enough)
    patterns = by_patterns(bins) if bins.count > enough * _WORTH_PATTERNS else None
    return Reference(patterns if patterns and patterns.count < bins.count else bins, groups)
