"""Choose how many of each source's samples make a stream's next window.

Every rank must get the same number of full batches from its window. So we search for the longest run of the next
samples that the planner fits into that many. What was read beyond it opens the next window, so no sample waits longer.

Sources are merged by *due* time: a source's amount so far, in summed size or samples, divided by its share. A window
holds what is due within its *reach*. The choice depends on the samples alone, and not on how far ahead they were read.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Floats
from evenbatch.planning._internal import Batcher, Options, problem_of
from evenbatch.sampler._reader import Reader

_TRIES = 8  # once the answer is bracketed


@dataclass(frozen=True)
class Pace:
    """What one window hands on to the next."""

    shares: list[float]
    clocks: list[float]  # each source's due time so far, from the window's start
    reach: float = 0.0  # for each batch. It is 0 until it is known


@dataclass(frozen=True, eq=False)
class Cut:
    counts: list[int]  # of each source's first samples
    batcher: Batcher
    pace: Pace


def cut_of(readers: list[Reader], counts: list[int], options: Options, pace: Pace) -> Cut:
    parts: list[NDArray[Any]] = [reader.sizes[:count] for reader, count in zip(readers, counts, strict=True) if count]
    if len({part.shape[1] for part in parts}) > 1:
        raise ValueError("The sources' sizes differ in their dimensions. Give every size the same shape.")
    alone = replace(options, ranks=1, accumulate=1, oversize="alone")
    problem = problem_of(np.concatenate(parts), alone) if parts else problem_of([], Options(max_samples=1))
    return Cut(counts, Batcher(problem), pace)


def next_cut(readers: list[Reader], options: Options, by: str, pace: Pace, batches: int) -> Cut:
    by = by if len(readers) > 1 else "load"
    reach = pace.reach * batches or _first_reach(readers, by, pace.shares, batches)
    best, fits, too_far, tries = None, 0.0, math.inf, 0
    while best is None or tries < _TRIES:
        amounts = [
            _within(reader, by, (reach - clock) * share, batches) if share else np.empty(0)
            for reader, share, clock in zip(readers, pace.shares, pace.clocks, strict=True)
        ]
        clocks = [
            clock + float(taken.sum()) / share - reach if share else 0.0
            for taken, share, clock in zip(amounts, pace.shares, pace.clocks, strict=True)
        ]
        cut = cut_of(readers, [len(taken) for taken in amounts], options, Pace(pace.shares, clocks, reach / batches))
        needed = cut.batcher.count
        if needed > batches:
            too_far = reach
            if too_far - fits < 1e-9 * too_far or tries > 64:  # many samples are due at once
                return best or _one_each(readers, options, cut, batches)
        else:
            full = any(reader.loads[:count].sum() > batches for reader, count in zip(readers, cut.counts, strict=True))
            if full or needed >= batches - batches // 256 or is_last(readers, cut):
                return cut
            best, fits = cut if needed else None, reach
        tries += too_far < math.inf
        reach *= min((batches - 0.5) / max(needed - 0.5, 1e-9), 2) if batches > 1 else 2
        reach = reach if fits < reach < too_far else (fits + too_far) / 2
    return best


def is_last(readers: list[Reader], cut: Cut) -> bool:
    """Whether nothing is left of the sources that have a share."""
    drawn = zip(readers, cut.counts, cut.pace.shares, strict=True)
    return all(reader.ended and count == len(reader.samples) for reader, count, share in drawn if share)


def _one_each(readers: list[Reader], options: Options, cut: Cut, batches: int) -> Cut:
    """As many samples as batches, which always fit."""
    counts = np.diff(np.minimum(np.cumsum([0, *cut.counts]), batches)).tolist()
    return cut_of(readers, counts, options, Pace(cut.pace.shares, [0.0] * len(counts)))


def _amounts(reader: Reader, by: str) -> Floats:
    if by == "samples":
        return np.ones(len(reader.samples))
    return reader.loads if by == "load" else reader.sizes[:, 0].astype(np.float64)


def _within(reader: Reader, by: str, amount: float, batches: int) -> Floats:
    """The amounts of the source's next samples that lie mostly within `amount`, or just overfill the `batches`."""
    if by == "load":
        reader.fill(min(amount, batches))
    else:
        reader.fill(batches, **{"count" if by == "samples" else "size": amount})
    if len(reader.samples) < 2:  # a state then always has a size by which to know this source again
        reader.fill(batches, count=1)
    amounts = _amounts(reader, by)
    due = np.searchsorted(np.cumsum(amounts) - amounts / 2, amount, side="right")
    return amounts[: min(due, np.searchsorted(np.cumsum(reader.loads), batches, side="right") + 1)]


def _first_reach(readers: list[Reader], by: str, shares: list[float], batches: int) -> float:
    """A low guess, from each source's first few samples."""
    load, few = 0.0, min(batches, 16)
    for reader, share in zip(readers, shares, strict=True):
        if share:
            reader.fill(math.inf, count=few)
            load += share * float(reader.loads[:few].sum()) / (float(_amounts(reader, by)[:few].sum()) or 1)
    return 0.9 * batches / (load or 1)
