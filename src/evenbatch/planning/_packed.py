"""Batches whose dimensions are all packed: fix their number with no seed, then deal each epoch to that number.

A packing that uses no seed proves that the number can be reached. Each epoch deals a fresh shuffle into exactly that
many batches. Where the fit is too tight for a fair draw, the epoch falls back to the proof itself, with samples of like
size exchanged. A batch is never added.
"""

import math

import numpy as np

from evenbatch.planning._bins import bins_of, fewest_bins
from evenbatch.planning._deal import deal
from evenbatch.planning._kernel import Floats, Ints, each, kernel
from evenbatch.planning._kinds import Kinds
from evenbatch.planning._random import draw, key_of
from evenbatch.planning._tickets import refill, shuffled, totals
from evenbatch.planning._trade import fits

_BLOCK = 64  # batches that are dealt together, at the least
_SHARD = 1 << 19  # samples that one thread deals at a time
_FIXED_KEY = key_of("fixed")


class Packed:
    """`wanted` is the number of batches to plan for. `batches` makes that many, or any more up to one a sample."""

    def __init__(self, kinds: Kinds, slots: int, shuffle: bool) -> None:
        self._kinds, self._shuffle = kinds, shuffle
        self._samples = len(kinds.codes)
        self._block = -(-_BLOCK // slots) * slots
        limited = np.isfinite(kinds.limits)
        # Powers of two bring the limits near 1, so that columns can be compared and sums stay exact.
        scale = np.ldexp(1.0, -np.frexp(kinds.limits[limited])[1])
        self._limits = kinds.limits[limited] * scale
        self._sizes = np.ascontiguousarray(np.vstack([kinds.sizes[:, limited] * scale, np.zeros(len(scale))]))
        self._costs = np.append(kinds.costs.sum(axis=1), 0.0)
        bounds = (self._sizes[:-1] * kinds.counts[:, None]).sum(axis=0) / self._limits
        self._lead = int(bounds.argmax())
        self._bound = float(bounds.max())
        self._varied = np.flatnonzero(np.ptp(self._sizes[:-1], axis=0))
        self._bins: tuple[Floats, Ints, float, int, int, bool] | None = None
        self.wanted = self._fewest = self._prove()
        if shuffle and self._lead in self._varied:  # a fair draw needs a little room: under 1%, in whole steps
            spare = min(0.009, 0.03 * self._bound / self._samples)
            roomy = int((self._bound if self._bins else self._fewest) * (1 + spare))
            self.wanted = max(self._fewest, min(roomy, self._samples) // slots * slots)

    def batches(self, count: int, key: int) -> tuple[Ints, Ints]:
        """Return the tickets and offsets of exactly `count` batches."""
        for attempt in range(1 if self._samples > _SHARD else 4):
            dealt = self._deal(count, key_of(key, attempt), loose=self._shuffle and attempt < 3)
            if dealt:
                return dealt
        tickets, offsets = self.proof(key if self._shuffle else None)
        if self._shuffle:
            _stir(tickets, offsets, np.argsort(tickets >> 32, kind="stable"), self._sizes, self._limits, key)
        return tickets, self._split(tickets, offsets, count)

    def proof(self, key: int | None) -> tuple[Ints, Ints]:
        """The packing into the fewest batches. A `key` draws which sample of a kind takes each place."""
        packing = bins_of(*self._bins) if self._bins else self._deal(self._fewest, _FIXED_KEY, loose=False)
        assert packing, "the same deal succeeded when the number was fixed"
        refill(packing[0], self._kinds, key)
        return packing

    def _prove(self) -> int:
        """The fewest batches that bin packing reaches, where at most one column varies, or a deal with a fixed key."""
        least, most = max(1, math.ceil(self._bound * (1 - 1e-12))), self._samples
        column = int(self._varied[0]) if len(self._varied) else self._lead
        sizes = np.ascontiguousarray(self._sizes[:-1, column])
        if len(self._varied) <= 1 and (np.diff(sizes) <= 0).all():
            others = np.flatnonzero((np.arange(len(self._limits)) != column) & (self._sizes[0] > 0))
            depth = int((self._limits[others] // self._sizes[0, others]).min(initial=most))
            most, pairs = fewest_bins(sizes, self._kinds.counts, self._limits[column], depth)
            self._bins = (sizes, self._kinds.counts, self._limits[column], depth, most, pairs)
            if not len(others) or most <= least * 1.002:
                return most

        # Gallop up from the lower bound, then bisect, to within 0.2%.
        near = stride = max(1, least // 500)
        failed = least - 1
        while most - failed > near:
            trial = min(failed + stride, (failed + most) // 2)
            if self._deal(trial, _FIXED_KEY, loose=False):
                most, self._bins = trial, None
            else:
                failed, stride = trial, stride * 4
        return most

    def _deal(self, count: int, key: int, loose: bool) -> tuple[Ints, Ints] | None:
        tickets, offsets = shuffled(self._kinds, key), np.zeros(count + 1, np.int64)
        if count == self._samples:
            return tickets, np.arange(count + 1)

        # Shards are dealt apart, so their number must not depend on the threads.
        blocks = max(1, count // self._block)
        shards = max(1, min(self._samples // _SHARD, blocks // 16))
        firsts = np.append(np.arange(shards) * blocks // shards * self._block, count)
        starts = np.array([0, self._samples])
        if shards > 1:
            starts = _shard_starts(tickets, self._sizes, self._lead, firsts, self._bound * self._limits[self._lead])
        effort = min(max(8, 20_000_000 // self._samples), 2000)

        def deal_shard(shard: int) -> bool:
            ends = offsets[firsts[shard] + 1 : firsts[shard + 1] + 1]
            stream = tickets[starts[shard] : starts[shard + 1]]
            shard_key = key_of(key, shard) * 2 + loose
            if not deal(
                stream, ends, self._sizes, self._costs, self._limits, self._lead, self._block, effort, shard_key
            ):
                return False
            ends += starts[shard]
            return True

        return (tickets, offsets) if all(each(deal_shard, range(shards))) else None

    def _split(self, tickets: Ints, offsets: Ints, count: int) -> Ints:
        """Halve the dearest batches until there are `count`."""
        while (short := count + 1 - len(offsets)) > 0:
            paid = totals(tickets, offsets, self._kinds.costs, self._kinds.padded)
            halvable = np.flatnonzero(np.diff(offsets) > 1)
            chosen = halvable[np.argsort(-paid[halvable], kind="stable")[:short]]
            offsets = np.insert(offsets, chosen + 1, (offsets[chosen] + offsets[chosen + 1]) // 2)
        return offsets


@kernel
def _shard_starts(tickets: Ints, sizes: Floats, lead: int, firsts: Ints, total: float) -> Ints:
    """Cut the stream where each shard has its share of the `lead` column, and a sample for each batch. Linear."""
    starts = np.full(len(firsts), len(tickets))
    starts[0] = place = 0
    load = 0.0
    for shard in range(1, len(firsts) - 1):
        share = total * firsts[shard] / firsts[-1]
        soonest, latest = place + firsts[shard] - firsts[shard - 1], len(tickets) - (firsts[-1] - firsts[shard])
        while place < latest and (place < soonest or load + sizes[tickets[place] >> 32, lead] / 2 <= share):
            load += sizes[tickets[place] >> 32, lead]
            place += 1
        starts[shard] = place
    return starts


@kernel
def _stir(tickets: Ints, offsets: Ints, ranked: Ints, sizes: Floats, limits: Floats, key: int) -> None:
    """Swap each sample with one a few places from it in order of cost, if both batches still fit. Linear."""
    owners = np.empty(len(tickets), np.int32)
    loads = np.zeros((len(offsets) - 1, len(limits)))
    for batch in range(len(loads)):
        for place in range(offsets[batch], offsets[batch + 1]):
            owners[place] = batch
            for column in range(len(limits)):
                loads[batch, column] += sizes[tickets[place] >> 32, column]
    for rank in range(1, len(ranked)):
        here, there = ranked[rank], ranked[rank - draw(key, rank, min(rank, 8) + 1)]
        one, other = tickets[here] >> 32, tickets[there] >> 32
        if (
            one != other
            and fits(loads, owners[here], sizes, other, one, limits)
            and fits(loads, owners[there], sizes, one, other, limits)
        ):
            tickets[here], tickets[there] = tickets[there], tickets[here]
            for column in range(len(limits)):
                loads[owners[here], column] += sizes[other, column] - sizes[one, column]
                loads[owners[there], column] -= sizes[other, column] - sizes[one, column]
