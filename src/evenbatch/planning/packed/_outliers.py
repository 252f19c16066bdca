"""Set aside the few samples that are so costly that no batch with one can be level with the others.

Each gets a batch of its own, whose room is filled in the order of the shuffle. Those batches later meet in the same
steps. The greedy fill would give them the smallest samples, which every other step would then lack. WLB-LLM's outlier
queues are the same idea.
"""

import numpy as np

from evenbatch._support.kernels import in_place_kernel
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import class_of
from evenbatch.planning._sorting import order_of
from evenbatch.planning.packed._instance import Instance, excess, replace

_LOOKAHEAD = 256  # samples that a batch may pass over in search of its last few


def outlier_classes(instance: Instance, counts: Ints, tightest: int, batches: int) -> int:
    """How many of the costliest classes make a batch costlier than the rest, even beside the cheapest half."""
    sizes, costs = instance.sizes[:-1, tightest], instance.sizes[:-1, -1]
    loads = np.cumsum((sizes * counts)[::-1])[::-1]  # from each class down
    total_costs = np.cumsum((costs * counts)[::-1])[::-1]
    load = loads[0] / batches
    rates = total_costs / np.maximum(loads, 1e-300)
    half = np.searchsorted(-loads, -loads / 2, side="right") - 1
    cheapest_batches = costs + np.maximum(load - sizes, 0) * np.minimum(rates[half], rates)
    is_outlier = cheapest_batches > 1.005 * load * rates
    return int(np.argmin(is_outlier & (np.cumsum(counts) < batches)))


def fill_outlier_batches(
    instance: Instance, shuffle: Ints, classes: int, tightest: int, load: float
) -> tuple[Ints, Ints]:
    """Return the shuffle with the outliers' batches at its front, from the costliest down, and their offsets."""
    is_outlier = class_of(shuffle) < classes
    outliers = shuffle[is_outlier]
    outliers = outliers[order_of(class_of(outliers))]
    items, offsets = np.append(outliers, shuffle[~is_outlier]), np.zeros(len(outliers) + 1, np.int64)
    _fill(instance, outliers, items, offsets, np.zeros((len(outliers), instance.sizes.shape[1])), tightest, load)
    return items, offsets


@in_place_kernel
def _fill(
    instance: Instance, outliers: Ints, items: Ints, offsets: Ints, loads: Floats, tightest: int, load: float
) -> None:
    """`items` has a free place for each outlier, and then the shuffle. Linear, plus the lookahead for each outlier."""
    filled, front = 0, len(outliers)
    for batch in range(len(outliers)):
        items[filled] = outliers[batch]
        replace(instance.sizes, loads, batch, class_of(outliers[batch]), instance.vacancy)
        filled += 1
        for place in range(front, len(items)):
            if loads[batch, tightest] >= load or place - front > _LOOKAHEAD:
                break
            item = items[place]
            if not excess(instance, loads, batch, class_of(item)):
                replace(instance.sizes, loads, batch, class_of(item), instance.vacancy)
                items[place] = items[front]
                items[filled] = item
                filled, front = filled + 1, front + 1
        offsets[batch + 1] = filled
