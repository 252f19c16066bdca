"""Choose how many of each source's samples make a stream's next window.

Every rank must get the same number of full batches from its window. So we search for the longest run of the next
samples that the planner fits into that many. What was read beyond it opens the next window.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evenbatch._support.types import Ints
from evenbatch.planning._internal import Batcher, Options, problem_of
from evenbatch.sampler.stream._fair_queue import FairQueue
from evenbatch.sampler.stream._reader import Reader

_LENGTHS = 256  # of a window, among which the search chooses
_MANY_BATCHES = 128  # from here on, one that is part-full is not worth another try
_ROUNDING = 1 + 1e-9  # of summed loads


@dataclass(frozen=True, eq=False)
class Selection:
    """A window's samples, and what the next window starts from."""

    counts: list[int]  # of each source's first samples
    batcher: Batcher
    queue: FairQueue  # after these samples
    fill: float  # the mean load of a batch, which is the next search's first guess


def selection_of(
    readers: Sequence[Reader], counts: list[int], options: Options, queue: FairQueue, fill: float
) -> Selection:
    return Selection(counts, _batcher(sizes_of(readers, counts), options), queue, fill)


def select(readers: Sequence[Reader], options: Options, queue: FairQueue, fill: float, batches: int) -> Selection:
    """The most samples that fit in `batches`, taken in the queue's order."""
    sources, loads = queue.merged(readers, batches * _ROUNDING)

    def counts_in(length: int) -> list[int]:
        return np.bincount(sources[:length], minlength=len(readers)).tolist()

    all_counts = counts_in(len(sources))
    if not len(sources):
        return selection_of(readers, all_counts, options, queue, fill)
    sizes = sizes_of(readers, all_counts)  # source by source
    rows = np.argsort(np.argsort(sources, kind="stable"))  # of `sizes`, in the queue's order
    equal_sizes = bool((sizes == sizes[0]).all())
    lengths = _lengths_to_try(len(sources), batches, equal_sizes)
    summed_loads = np.cumsum(loads)[lengths - 1]

    @cache
    def batcher_for(choice: int) -> Batcher:
        return _batcher(sizes[np.sort(rows[: lengths[choice]])], options)

    if queue.is_empty_after(readers, all_counts):
        guess = len(lengths) - 1
    else:
        guess = max(int(np.searchsorted(summed_loads, fill * batches * _ROUNDING, side="right")) - 1, 0)
    good_enough = batches + 1 if equal_sizes or batches < _MANY_BATCHES else batches
    choice = _last_that_fits(lambda choice: batcher_for(choice).count, len(lengths), guess, batches, good_enough)
    counts = counts_in(lengths[choice])
    return Selection(counts, batcher_for(choice), queue.after(readers, counts), float(summed_loads[choice]) / batches)


def sizes_of(readers: Sequence[Reader], counts: list[int]) -> NDArray[Any]:
    parts = [reader.sizes[:count] for reader, count in zip(readers, counts, strict=True) if count]
    if len({part.shape[1] for part in parts}) > 1:
        raise ValueError("The sources' sizes differ in their dimensions. Give every size the same shape.")
    return np.concatenate(parts) if parts else np.empty(0)


def _batcher(sizes: NDArray[Any], options: Options) -> Batcher:
    alone = replace(options, ranks=1, accumulate=1, oversize="alone")
    return Batcher(problem_of(sizes, alone if len(sizes) else Options(max_samples=1)))


def _lengths_to_try(most: int, batches: int, equal: bool) -> Ints:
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
