"""Order one rank's own batches so that, with no communication, the ranks' steps are level and fair.

Every rank has as many batches, and visits them in the same order of places. With the batches sorted by cost, all ranks
run their k-th dearest at once, which is level. For fairness, a block of batches of like cost is sorted by size instead,
and each rank begins at another point of it. The blocks are as wide as the `fair` option can pay for. Where
the cheap batches are the unusual ones, a single block does better: those that gain most for how long they would wait.
"""

from itertools import pairwise

import numpy as np

from evenbatch._support.random import key_of
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._batches import Batcher
from evenbatch.planning._options import Options
from evenbatch.planning._steps import FAIRNESS_MAY_COST, Steps

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples are evenly spread, however few are taken.
_WIDTHS = (1, 0.3, 0.15, 0.1, 0.07, 0.05, 0.03, 0.02, 0.01)  # of a block, as a share of its dearest batch's cost
_SPENT = 0.95  # of what fairness may cost. The rest is lost because the ranks' blocks differ.


def plan_one_rank(batcher: Batcher, options: Options, rank: int, key: int) -> tuple[Ints, Ints]:
    """Return the indices and offsets of a rank's batches, in order. `key` is the same on every rank."""
    batches = batcher.batches(key_of(key, rank) if options.shuffle else 0)
    steps = batches.steps
    if not options.shuffle:
        return batches.in_order(steps.batches)
    places = np.arange(len(steps.paid))
    if options.fair is not False and len(steps.drift):
        means = steps.drift[0] / np.maximum(steps.counts, 1)
        bounds = [0, len(places)]
        if not options.fair and options.ranks > 1:
            choices = (places, _blocks(steps.paid)), _pool(steps.paid, means)
            places, bounds = min(choices, key=lambda choice: _unfairness(steps, means, *choice))
        for start, stop in pairwise(bounds):
            by_size = places[start:stop][np.argsort(means[places[start:stop]], kind="stable")]
            places[start:stop] = np.roll(by_size, rank * (stop - start) // options.ranks)
    visits = np.argsort(np.argsort((key_of(key, "places") % 2**30 / 2**30 + np.arange(len(places)) * _GOLDEN) % 1))
    return batches.in_order(steps.batches[places[visits]])


def _blocks(paid: Floats) -> list[int]:
    """The bounds of the widest blocks that we can pay for, if each batch takes as long as its block's dearest."""
    negated = -paid
    for width in _WIDTHS:
        ends, bounds = np.searchsorted(negated, negated * (1 - width), side="right").tolist(), [0]
        while bounds[-1] < len(paid):
            bounds.append(ends[bounds[-1]])
        if paid.sum() >= (1 - _SPENT * FAIRNESS_MAY_COST) * (paid[bounds[:-1]] * np.diff(bounds)).sum():
            return bounds
    return [0]


def _pool(paid: Floats, means: Floats) -> tuple[Ints, list[int]]:
    """An order of the batches that begins with one block, and that block's bounds."""
    waits = paid[0] - paid
    order = np.argsort(waits / (means * means + 1), kind="stable")
    count = int(np.searchsorted(np.cumsum(waits[order]), _SPENT * FAIRNESS_MAY_COST * paid.sum(), side="right"))
    return np.append(order[:count], np.sort(order[count:])), [0, count]


def _unfairness(steps: Steps, means: Floats, places: Ints, bounds: list[int]) -> float:
    """The sum of the squares of the steps' mean sizes, if each step has that of its whole block."""
    blocks = [places[start:stop] for start, stop in pairwise(bounds)]
    spread = sum(len(one) * (steps.drift[0, one].sum() / max(steps.counts[one].sum(), 1)) ** 2 for one in blocks)
    return float(spread + np.square(means[places[bounds[-1] :]]).sum())
