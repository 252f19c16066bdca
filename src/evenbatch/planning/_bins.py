"""Plain bin packing of one dimension, on the counts of each size. It uses no seed.

Each bin starts with the largest sample left. A bin's pattern is repeated for as long as the counts last, so the work
grows with the number of distinct sizes, not of samples.
"""

import numpy as np

from evenbatch.planning._kernel import Floats, Ints, kernel

_PAIR_TRIES = 256


def fewest_bins(sizes: Floats, counts: Ints, limit: float, most: int) -> tuple[int, bool]:
    """Return the fewest bins that either rule reaches, and the rule, to pass to `bins_of`."""
    nothing = np.empty(0, np.int64)
    return min((_pack(sizes, counts, limit, most, pairs, nothing, nothing), pairs) for pairs in (False, True))


def bins_of(sizes: Floats, counts: Ints, limit: float, most: int, bins: int, pairs: bool) -> tuple[Ints, Ints]:
    """Return tickets that hold only a kind, and the offsets of the bins."""
    tickets, offsets = np.empty(counts.sum(), np.int64), np.zeros(bins + 1, np.int64)
    _pack(sizes, counts, limit, most, pairs, tickets, offsets)
    return tickets, offsets


@kernel
def _pack(sizes: Floats, counts: Ints, limit: float, most: int, pairs: bool, tickets: Ints, offsets: Ints) -> int:
    """Fill bins of at most `most` samples, and count them. With no `tickets` to write to, only count.

    Without `pairs` this is first-fit decreasing. With it, a bin that the next size would leave a gap in ends with two
    samples of middling size, if they fit better. That saves small samples, which are what fills gaps later.
    """
    left = counts.copy()
    skip = np.arange(len(sizes) + 1)  # leads past kinds that have run out
    pattern, uses = np.empty(len(sizes), np.int64), np.zeros(len(sizes), np.int64)
    bins = 0
    while True:
        room, held, length = limit, 0, 0
        kind = _stocked(skip, 0)
        if kind == len(sizes):
            return bins
        while kind < len(sizes) and held < most:
            take = min(left[kind] - uses[kind], most - held)
            if sizes[kind]:
                take = int(min(take, room / sizes[kind]))
            if pairs and (held or take > 1) and sizes[kind]:
                if take > 1 and room - take * sizes[kind] < sizes[kind]:
                    take -= 1  # stop short, so that the last place is looked at by itself
                elif take == 1 and held + 2 <= most and room < 2 * sizes[kind]:
                    kind = _better_pair(sizes, left, uses, skip, kind, room)
            if not uses[kind]:
                pattern[length] = kind
                length += 1
            uses[kind] += take
            room -= take * sizes[kind]
            held += take
            kind = _largest_within(sizes, left, uses, skip, room)

        repeats = left[pattern[0]]
        for kind in pattern[:length]:
            repeats = min(repeats, left[kind] // uses[kind])
        if len(tickets):
            for bin_ in range(bins, bins + repeats):
                place = offsets[bin_]
                for kind in pattern[:length]:
                    for _ in range(uses[kind]):
                        tickets[place] = kind << 32
                        place += 1
                offsets[bin_ + 1] = place
        bins += repeats
        for kind in pattern[:length]:
            left[kind] -= repeats * uses[kind]
            uses[kind] = 0
            if not left[kind]:
                skip[kind] = kind + 1


@kernel
def _better_pair(sizes: Floats, left: Ints, uses: Ints, skip: Ints, single: int, room: float) -> int:
    """Return the larger kind of the pair that best fills `room`, or `single` if it fills it as well alone.

    Of pairs that are as good, the one nearest to two halves wins.
    """
    best, gap = single, room - sizes[single]
    kind = _first_within(sizes, room / 2)
    for _ in range(_PAIR_TRIES):
        if not gap or kind < single:
            break
        if kind < len(sizes) and left[kind] > uses[kind]:
            uses[kind] += 1
            mate = _largest_within(sizes, left, uses, skip, room - sizes[kind])
            uses[kind] -= 1
            if mate < len(sizes) and room - sizes[kind] - sizes[mate] < gap:
                best, gap = kind, room - sizes[kind] - sizes[mate]
        kind -= 1
    return best


@kernel
def _largest_within(sizes: Floats, left: Ints, uses: Ints, skip: Ints, room: float) -> int:
    """The largest kind that fits `room` and that the pattern has not used up, or `len(sizes)`."""
    kind = _stocked(skip, _first_within(sizes, room))
    while kind < len(sizes) and left[kind] == uses[kind]:
        kind = _stocked(skip, kind + 1)
    return kind


@kernel
def _first_within(sizes: Floats, room: float) -> int:
    low, high = 0, len(sizes)
    while low < high:
        middle = (low + high) // 2
        if sizes[middle] > room:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _stocked(skip: Ints, kind: int) -> int:
    """The first kind from `kind` on that has samples left. Paths are halved, as in union-find."""
    while skip[kind] != kind:
        skip[kind] = skip[skip[kind]]
        kind = skip[kind]
    return kind
