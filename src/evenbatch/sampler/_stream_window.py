"""Choose how many of each source's samples make a stream's next window.

Every rank must get the same number of full batches from its window. So we search for the longest run of the next
samples that the planner fits into that many. What was read beyond it opens the next window.

Sources are merged by weighted fair queueing. A sample's *due* time is its source's amount so far, in summed size or
samples, divided by the source's share. The choice depends on the samples alone, not on how far ahead they were read.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Floats, Ints
from evenbatch.planning._internal import Batcher, Options, problem_of
from evenbatch.sampler._reader import Reader

_LENGTHS = 256  # of a window, among which the search chooses
_MANY_BATCHES = 128  # from here on, one that is part-full is not worth another try
_ROUNDING = 1 + 1e-9  # of summed loads


@dataclass(frozen=True)
class Pace:
    """What one window hands on to the next."""

    shares: list[float]
    clocks: list[float]  # each source's due time so far, from the window's start
    fill: float = 1.0  # the load of a batch, from which the next search starts


@dataclass(frozen=True, eq=False)
class Cut:
    counts: list[int]  # of each source's first samples
    batcher: Batcher
    pace: Pace


def cut_of(readers: list[Reader], counts: list[int], options: Options, pace: Pace) -> Cut:
    return Cut(counts, _batcher(_sizes(readers, counts), options), pace)


def next_cut(readers: list[Reader], options: Options, by: str, pace: Pace, batches: int) -> Cut:
    sources, loads = _merged(readers, by, pace, batches)

    def counts_in(length: int) -> list[int]:
        return np.bincount(sources[:length], minlength=len(readers)).tolist()

    if not len(sources):
        return cut_of(readers, counts_in(0), options, pace)
    sizes = _sizes(readers, counts_in(len(sources)))
    places = np.argsort(np.argsort(sources, kind="stable"))  # in `sizes`, which lie source by source
    equal, summed = bool((sizes == sizes[0]).all()), np.cumsum(loads)
    lengths = _lengths(len(sources), batches, equal)

    @cache
    def batcher_for(choice: int) -> Batcher:
        return _batcher(sizes[np.sort(places[: lengths[choice]])], options)

    guess = int(np.searchsorted(summed[lengths - 1], pace.fill * batches * _ROUNDING, side="right")) - 1
    if is_last(readers, counts_in(len(sources)), pace):
        guess = len(lengths) - 1
    enough = batches + 1 if equal or batches < _MANY_BATCHES else batches
    choice = _last_that_fits(lambda choice: batcher_for(choice).count, len(lengths), max(guess, 0), batches, enough)
    counts, fill = counts_in(lengths[choice]), float(summed[lengths[choice] - 1]) / batches
    return Cut(counts, batcher_for(choice), Pace(pace.shares, _clocks_after(readers, counts, by, pace), fill))


def is_last(readers: list[Reader], counts: list[int], pace: Pace) -> bool:
    """Whether nothing is left of the sources that have a share, after that many of each."""
    drawn = zip(readers, counts, pace.shares, strict=True)
    return all(reader.ended and count == len(reader.samples) for reader, count, share in drawn if share)


def _sizes(readers: list[Reader], counts: list[int]) -> NDArray[Any]:
    parts = [reader.sizes[:count] for reader, count in zip(readers, counts, strict=True) if count]
    if len({part.shape[1] for part in parts}) > 1:
        raise ValueError("The sources' sizes differ in their dimensions. Give every size the same shape.")
    return np.concatenate(parts) if parts else np.empty(0)


def _batcher(sizes: NDArray[Any], options: Options) -> Batcher:
    alone = replace(options, ranks=1, accumulate=1, oversize="alone")
    return Batcher(problem_of(sizes, alone if len(sizes) else Options(max_samples=1)))


def _lengths(most: int, batches: int, equal: bool) -> Ints:
    """The numbers of samples to try. The first always fits. Equal sizes fill batches only in multiples of those."""
    stride = batches if equal else max(most // _LENGTHS, 1)
    return np.append(np.arange(batches, most, stride), most)


def _last_that_fits(needed: Callable[[int], int], choices: int, guess: int, batches: int, enough: int) -> int:
    """Exponential search from the guess, then bisection. It stops at a choice that needs `enough` of the batches."""
    fits, too_long, choice, jump = 0, choices, guess, 1
    while True:
        if needed(choice) > batches:
            too_long, choice = choice, choice - jump
        elif needed(choice) >= enough:
            return choice
        else:
            fits, choice = choice, choice + jump
        if too_long - fits <= 1:
            return fits
        jump *= 2
        if not fits < choice < too_long:
            choice = (fits + too_long) // 2


def _merged(readers: list[Reader], by: str, pace: Pace, batches: int) -> tuple[Ints, Floats]:
    """The source and the load of each next sample, in order, for as long as the loads fit the batches."""
    room = batches * _ROUNDING
    if len(readers) == 1:
        readers[0].fill(room)
        count = int(np.searchsorted(np.cumsum(readers[0].loads), room, side="right"))
        return np.zeros(count, np.int64), readers[0].loads[:count]
    queues = [
        _queue(reader, source, by, pace.shares[source], pace.clocks[source])
        for source, reader in enumerate(readers)
        if pace.shares[source]
    ]
    sources, loads = [], []
    for _, source, load in heapq.merge(*queues):
        if (room := room - load) < 0:
            break
        sources.append(source)
        loads.append(load)
    return np.array(sources, np.int64), np.array(loads)


def _queue(reader: Reader, source: int, by: str, share: float, clock: float) -> Iterator[tuple[float, int, float]]:
    """Each next sample's due time, source and load. A source that is seldom due holds just its next sample."""
    taken = 0
    while True:
        if taken == len(reader.samples):
            reader.read_more(max(taken, reader.released) // 4 + 1)
        if taken == len(reader.samples):
            return
        for amount, load in zip(_amounts(reader, by, taken, None).tolist(), reader.loads[taken:].tolist(), strict=True):
            yield clock + amount / share / 2, source, load
            clock += amount / share
        taken = len(reader.samples)


def _amounts(reader: Reader, by: str, start: int, stop: int | None) -> Floats:
    sizes = reader.sizes[start:stop, 0]
    return np.ones(len(sizes)) if by == "samples" else sizes.astype(np.float64)


def _clocks_after(readers: list[Reader], counts: list[int], by: str, pace: Pace) -> list[float]:
    """Each source's due time after these samples, counted from the earliest of those that go on."""
    clocks = {
        source: pace.clocks[source]
        + (float(_amounts(reader, by, 0, count).sum()) / pace.shares[source] if count else 0)
        for source, (reader, count) in enumerate(zip(readers, counts, strict=True))
        if pace.shares[source] and count < len(reader.samples)
    }
    now = min(clocks.values(), default=0.0)
    return [clocks.get(source, now) - now for source in range(len(readers))]
