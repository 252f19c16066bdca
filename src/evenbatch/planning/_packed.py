"""Batches whose dimensions are all packed: fix their number with no seed, then deal each epoch to that number.

A packing that uses no seed proves that the number can be reached. Each epoch deals a fresh shuffle into exactly that
many batches. Where the fit is too tight for a fair draw, the epoch falls back to the proof itself, with samples of like
size exchanged. A batch is never added.
"""

import math

import numpy as np

from evenbatch._support.random import key_of
from evenbatch._support.types import Ints
from evenbatch.planning._bins import Bins, fewest_bins
from evenbatch.planning._deal import SHARD, deal
from evenbatch.planning._kinds import Kinds
from evenbatch.planning._stir import split, stir
from evenbatch.planning._tickets import refill, shuffled
from evenbatch.planning._trade import Table

_FIXED_KEY = key_of("fixed")
_ATTEMPTS = 4


class Packed:
    """`wanted` is the number of batches to plan for. `batches` makes that many, or any more up to one a sample."""

    def __init__(self, kinds: Kinds, slots: int, shuffle: bool) -> None:
        self._kinds, self._slots, self._shuffle = kinds, slots, shuffle
        self._samples = len(kinds.codes)
        limited = np.isfinite(kinds.limits)
        # Powers of two bring the limits near 1, so that columns can be compared and sums stay exact.
        scale = np.ldexp(1.0, -np.frexp(kinds.limits[limited])[1])
        sizes, limits = kinds.sizes[:, limited] * scale, kinds.limits[limited] * scale
        with_nothing = np.ascontiguousarray(np.vstack([sizes, np.zeros(len(limits))]))
        self._table = Table(with_nothing, np.append(kinds.costs.sum(axis=1), 0.0), limits, len(sizes))
        bounds = (sizes * kinds.counts[:, None]).sum(axis=0) / limits
        self._lead, bound = int(bounds.argmax()), float(bounds.max())
        self._varied = np.flatnonzero(np.ptp(sizes, axis=0))

        self._fewest, self._bins = self._prove(max(1, math.ceil(bound * (1 - 1e-12))))
        self.wanted = self._fewest
        if shuffle and self._lead in self._varied:
            # A fair draw needs a little room: under 1%, less for batches of many samples, and only in whole steps.
            spare = min(0.009, 0.03 * bound / self._samples)
            roomy = min(int((bound if self._bins else self._fewest) * (1 + spare)), self._samples)
            self.wanted = max(self._fewest, roomy // slots * slots)

    def batches(self, count: int, key: int) -> tuple[Ints, Ints]:
        """Return the tickets and offsets of exactly `count` batches."""
        for attempt in range(1 if self._samples > SHARD else _ATTEMPTS):
            dealt = self._deal(count, key_of(key, attempt), loose=self._shuffle and attempt < _ATTEMPTS - 1)
            if dealt:
                return dealt
        if self._shuffle:
            tickets, offsets = self._bins.loosened(count).expand() if self._bins else self._fixed_deal()
            stir(self._kinds, self._table, tickets, offsets, key)
        else:
            tickets, offsets = self.tightest()
        return tickets, split(self._kinds, tickets, offsets, count)

    def tightest(self) -> tuple[Ints, Ints]:
        """Return the tickets and offsets of the packing that fixed the number."""
        if not self._bins:
            return self._fixed_deal()
        tickets, offsets = self._bins.expand()
        refill(tickets, self._kinds, None)
        return tickets, offsets

    def _prove(self, least: int) -> tuple[int, Bins | None]:
        """The fewest batches that bin packing reaches, where at most one column varies, or else a fixed deal."""
        most, bins, limits = self._samples, None, self._table.limits
        column = int(self._varied[0]) if len(self._varied) else self._lead
        sizes = np.ascontiguousarray(self._table.sizes[:-1, column])
        if len(self._varied) <= 1 and (np.diff(sizes) <= 0).all():
            first = self._table.sizes[0]
            others = (np.arange(len(limits)) != column) & (first > 0)  # constant, so they only cap the count
            depth = int((limits[others] // first[others]).min(initial=most))
            enough = -(-least // self._slots) * self._slots
            bins = fewest_bins(sizes, self._kinds.counts, limits[column], depth, enough)
            most = bins.count
            if not others.any() or most <= enough:
                return most, bins

        # Gallop up from the lower bound, then bisect, to within 0.2%.
        near = stride = max(1, least // 500)
        failed = least - 1
        while most - failed > near:
            trial = min(failed + stride, (failed + most) // 2)
            if self._deal(trial, _FIXED_KEY, loose=False):
                most, bins = trial, None
            else:
                failed, stride = trial, stride * 4
        return most, bins

    def _fixed_deal(self) -> tuple[Ints, Ints]:
        dealt = self._deal(self._fewest, _FIXED_KEY, loose=False)
        assert dealt, "the same deal succeeded when the number was fixed"
        return dealt

    def _deal(self, count: int, key: int, loose: bool) -> tuple[Ints, Ints] | None:
        tickets = shuffled(self._kinds, key)
        offsets = deal(self._table, tickets, self._lead, count, self._slots, loose, key)
        return None if offsets is None else (tickets, offsets)
