"""Cut a sequence of samples into batches, keeping its order.

The sequence comes as runs of samples of one size, so a trial cut costs one step for each run, not for each sample.
"""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from evenbatch._support.kernels import in_place_kernel
from evenbatch._support.types import Flags, Floats, Ints

_ONLY_COUNT = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Runs:
    rows: Ints  # (runs,) each run's row of `sizes` and `costs`
    counts: Ints  # (runs,)
    sizes: Floats
    costs: Floats
    limits: Floats
    padded: Flags
    buckets: Ints  # of each row. A batch ends where they change.

    def cut(self, cap: float = math.inf, backward: bool = False, ends: Ints = _ONLY_COUNT) -> tuple[int, float]:
        """Make each batch as long as the limits and a `cap` on its cost allow. Return their number and total cost.

        No other cut of this sequence has fewer batches, so the number is the same from either end.
        """
        table = self.rows, self.counts, self.sizes, self.costs, self.limits, self.padded, self.buckets
        return _cut(*table, cap, backward, ends, np.zeros((2, len(self.limits))))


def lowest_cap(runs: Runs, batches: int) -> tuple[float, float]:
    """Bisect for two close caps on a batch's cost: one that needs more than `batches`, and one that does not."""
    sample_costs = np.add.reduce(list(runs.costs.T))
    low, high = sample_costs.min() / 2, sample_costs.max() * int(runs.counts.sum()) * 2 * len(runs.limits)
    cap = runs.cut()[1] / batches  # the mean is a good first guess, and so is a little more
    for guess in count():
        if runs.cut(cap, backward=True)[0] <= batches:
            high = cap
        else:
            low = cap
        if high <= low * 1.0002:
            break
        nearby = low * 1.04 if cap == low else high / 1.04
        cap = nearby if guess < 2 and low < nearby < high else math.sqrt(low * high)
    return low, high


def cut_evenly(runs: Runs, batches: int) -> Ints:
    """Return the offsets of exactly `batches` batches, none empty, with the costliest as cheap as it can be.

    The result follows the low cap's cut from the front until it meets the high cap's cut from the back. Each batch lies
    inside a batch of one of those two cuts, so it is within the limits.
    """
    samples, (low, high) = int(runs.counts.sum()), lowest_cap(runs, batches)
    ends, from_back = np.full(batches, samples), np.full(batches + 1, samples)
    runs.cut(low, ends=ends)
    from_back[0] = 0
    runs.cut(high, backward=True, ends=from_back[1:])
    offsets: Ints = np.subtract(samples, from_back[::-1])
    np.maximum(offsets[1:], ends, out=offsets[1:])
    return np.minimum(offsets, np.arange(samples - batches, samples + 1), out=offsets)


@in_place_kernel
def _cut(
    rows: Ints,
    counts: Ints,
    sizes: Floats,
    costs: Floats,
    limits: Floats,
    padded: Flags,
    buckets: Ints,
    cap: float,
    backward: bool,
    ends: Ints,
    open_batch: Floats,
) -> tuple[int, float]:
    """Cut greedily, writing as many batch ends as `ends` holds. Linear in the runs, plus the ends written."""
    size, cost = open_batch[0], open_batch[1]  # in each column, the longest or the sum
    batches = samples = position = bucket = 0
    closed_cost = open_cost = 0.0
    for step in range(len(rows)):
        run = len(rows) - 1 - step if backward else step
        row, left = rows[run], counts[run]
        while left:
            room, batch_cost, sample_cost = float(left), 0.0, 0.0
            for column in range(len(limits)):
                if padded[column]:
                    longest = max(size[column], sizes[row, column])
                    padded_cost = max(cost[column], costs[row, column])
                    if longest:
                        room = min(room, limits[column] / longest - samples)
                    batch_cost += samples * padded_cost
                    sample_cost += padded_cost
                else:
                    if sizes[row, column]:
                        room = min(room, (limits[column] - size[column]) / sizes[row, column])
                    batch_cost += cost[column]
                    sample_cost += costs[row, column]
            if samples and buckets[row] != bucket:
                room = 0.0
            bucket = buckets[row]
            take = int(max(min(room, (cap - batch_cost) / sample_cost), 0.0 if samples else 1.0))

            if not samples:  # all but the last of the batches that lie inside this run
                whole = (left - 1) // take
                for batch in range(batches, min(batches + whole, len(ends))):
                    ends[batch] = position + (batch - batches + 1) * take
                batches += whole
                closed_cost += whole * take * sample_cost
                position += whole * take
                left -= whole * take
                take = left
            if take:
                for column in range(len(limits)):
                    if padded[column]:
                        size[column] = max(size[column], sizes[row, column])
                        cost[column] = max(cost[column], costs[row, column])
                    else:
                        size[column] += take * sizes[row, column]
                        cost[column] += take * costs[row, column]
                open_cost = batch_cost + take * sample_cost
                samples += take
                position += take
                left -= take
            if left:
                if batches < len(ends):
                    ends[batches] = position
                batches += 1
                closed_cost += open_cost
                samples = 0
                for column in range(len(limits)):
                    size[column] = cost[column] = 0.0
    return batches + 1, closed_cost + open_cost
