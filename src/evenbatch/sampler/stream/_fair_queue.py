"""Merge a stream's sources by weighted fair queueing.

Each source has a virtual clock: its amount so far, in summed size or samples, divided by its share. The sample whose
middle comes soonest on its source's clock is next. So the order does not depend on how far ahead the sources were read.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from evenbatch._support.types import Floats, Ints
from evenbatch.sampler.stream._reader import Reader


@dataclass(frozen=True)
class FairQueue:
    by: str
    shares: list[float]
    clocks: list[float]  # counted from the window's start

    def merged(self, readers: Sequence[Reader], room: float) -> tuple[Ints, Floats]:
        """The source and the load of each next sample, in order, for as long as the loads fit in `room`."""
        if len(readers) == 1:
            readers[0].fill(room)
            count = int(np.searchsorted(np.cumsum(readers[0].loads), room, side="right"))
            return np.zeros(count, np.int64), readers[0].loads[:count]
        queues = [self._queue(reader, source) for source, reader in enumerate(readers) if self.shares[source]]
        sources, loads = [], []
        for _, source, load in heapq.merge(*queues):
            room -= load
            if room < 0:
                break
            sources.append(source)
            loads.append(load)
        return np.array(sources, np.int64), np.array(loads)

    def after(self, readers: Sequence[Reader], counts: list[int]) -> Self:
        """After that many samples of each source. The clocks count from the earliest of those that go on."""
        clocks = {
            source: self.clocks[source] + float(self._amounts(reader, 0, count).sum()) / self.shares[source]
            for source, (reader, count) in enumerate(zip(readers, counts, strict=True))
            if self.shares[source] and count < len(reader.samples)
        }
        now = min(clocks.values(), default=0.0)
        return type(self)(self.by, self.shares, [clocks.get(source, now) - now for source in range(len(readers))])

    def is_empty_after(self, readers: Sequence[Reader], counts: list[int]) -> bool:
        """Whether nothing is left of the sources that have a share, after that many of each."""
        drawn = zip(readers, counts, self.shares, strict=True)
        return not any(share and reader.has_more_than(count) for reader, count, share in drawn)

    def _queue(self, reader: Reader, source: int) -> Iterator[tuple[float, int, float]]:
        """Each next sample's time, source and load. A source that is seldom due holds just its next sample."""
        share, clock, taken = self.shares[source], self.clocks[source], 0
        while True:
            if taken == len(reader.samples):
                reader.read_more(max(taken, reader.released) // 4 + 1)
            if taken == len(reader.samples):
                return
            amounts = self._amounts(reader, taken, None).tolist()
            for amount, load in zip(amounts, reader.loads[taken:].tolist(), strict=True):
                yield clock + amount / share / 2, source, load
                clock += amount / share
            taken = len(reader.samples)

    def _amounts(self, reader: Reader, start: int, stop: int | None) -> Floats:
        sizes = reader.sizes[start:stop, 0]
        return np.ones(len(sizes)) if self.by == "samples" else sizes.astype(np.float64)
