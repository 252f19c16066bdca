"""The planner, from top to bottom. docs/planner.md follows a dozen samples through it.

1. Check the arguments (`_options`, `_step_size`, `_problem`), and sort the samples into classes (`_size_classes`).
2. Fix the number of steps, with no seed (`padded/` or `packed/`).
3. Make exactly that many steps' worth of batches, with the epoch's key (the same two, through `_batches`).
4. Group the batches into steps that are level and fair, and shuffle those (`_fairness`, or `_buckets`).

With `context_parallel`, the same steps plan for blocks of ranks, whose batches are then dealt out (`split/`).
Otherwise the ranks matter only in what fairness costs. With `fair` given, 8 × 1 and 2 × 4 take the same steps.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.checks import whole
from evenbatch._support.random import key_of
from evenbatch._support.types import Budget, Flags, Ints, Labels, Layout, Oversize
from evenbatch.planning._batches import Batcher, Batches
from evenbatch.planning._buckets import spread_buckets
from evenbatch.planning._cost import Cost
from evenbatch.planning._fairness import FAIRNESS_MAY_COST
from evenbatch.planning._items import index_of
from evenbatch.planning._options import ContextParallel, Options
from evenbatch.planning._plan import Plan, Rows
from evenbatch.planning._problem import Problem, problem_of
from evenbatch.planning._size_classes import size_classes
from evenbatch.planning.packed._internal import PackedLayout
from evenbatch.planning.split._internal import Blocks


def plan(
    sizes: ArrayLike,
    budget: Budget = None,
    *,
    layout: Layout | Sequence[Layout] = "padded",
    ranks: int = 1,
    accumulate: int = 1,
    step_budget: Budget = None,
    seed: int = 0,
    epoch: int = 0,
    cost: Cost | Sequence[Cost] | None = None,
    max_samples: int | None = None,
    shuffle: bool = True,
    fair: bool | None = None,
    jitter: float = 0.02,
    multiple_of: int | Sequence[int] = 1,
    oversize: Oversize = "error",
    buckets: Labels | None = None,
    context_parallel: ContextParallel = 1,
) -> Plan:
    """Plan one epoch: each sample in one batch, no batch over budget, and a batch for every slot of every step.

    The plan is a pure function of the arguments, and its number of steps does not depend on `seed` or `epoch`.

    >>> len(plan([3, 5, 2, 6, 4, 4], budget=8, layout="packed", ranks=3))
    1

    Args:
        sizes: How big each sample is, of shape (n,), or (n, d) for d dimensions.
        budget: The most that a batch may occupy. With d dimensions, one for each, or None for no limit.
        layout: A "padded" batch occupies count × longest, and a "packed" one the sum. One, or one for each dimension.
        ranks: Data-parallel ranks.
        accumulate: Batches that a rank runs in each step.
        step_budget: The most that a step may occupy over all ranks. It replaces `accumulate`, which becomes the fewest
            turns that keep each batch within `budget`. Shuffled, padded steps get four batches if the sizes allow.
        seed: With `epoch`, picks the shuffle. Pass the same on every rank.
        epoch: The epoch to plan.
        cost: The time that a sample takes. By default its size, divided by the mean if there are several dimensions.
        max_samples: The most samples in a batch.
        shuffle: False gives the tightest plan, the same in every epoch.
        fair: How much to pay for steps that are like random draws from the data. None pays at most three points of step
            efficiency, True pays whatever it takes, and False pays nothing. The number of steps does not depend on it.
        jitter: How far apart in size, as a fraction, padded batch-mates may be drawn.
        multiple_of: A padded length, or a packed row, is rounded up to this and still fits the budget.
        oversize: A sample over the budget is an "error", or is left out ("drop"), or gets a batch "alone".
        buckets: A label for each sample, such as an image's shape. A batch holds one bucket only.
        context_parallel: Let blocks of this many neighbouring ranks, or "all", share a sample that is over the budget
            or that the others would wait for. The budget then binds `Plan.pieces`. It needs the packed layout.
    """
    options = Options.among(locals())
    return plan_epoch(problem_of(sizes, options, buckets=buckets), whole("epoch", epoch, least=0))


def pack(sizes: ArrayLike, capacity: Budget) -> Rows:
    """Pack samples into as few rows of `capacity` as we can, with no shuffle and no steps.

    >>> len(pack([3, 5, 2, 6, 4, 4], 8))
    3
    """
    problem = problem_of(sizes, Options(budget=capacity, layout="packed"), budget_name="capacity")
    if not len(problem.sizes):
        return Rows(np.empty(0, np.int64), np.zeros(1, np.int64))
    classes = size_classes(problem.sizes, problem.dimensions, None)
    items, offsets = PackedLayout(classes, slots=1, shuffle=False).reference()
    return Rows(index_of(items), offsets)


def plan_epoch(problem: Problem, epoch: int, served: Flags | None = None) -> Plan:
    """Plan the samples that have not been `served`."""

    def batches_for(problem: Problem) -> tuple[Ints, Ints]:
        # The batcher holds each sample's class, and is freed before `in_order` needs the most memory.
        batches, order = _batches_and_order(Batcher(problem, served), problem, epoch)
        return batches.in_order(order)

    indices, offsets = Blocks(problem).planned(batches_for) if problem.options.block > 1 else batches_for(problem)
    return Plan(indices, offsets, problem.options.slots, problem)


def _batches_and_order(batcher: Batcher, problem: Problem, epoch: int) -> tuple[Batches, Ints]:
    options = problem.options
    key = key_of(options.seed, epoch) if options.shuffle else 0
    batches = batcher.batches(key)
    ranked = batches.ranked
    if not (options.shuffle and batcher.count):
        return batches, ranked.order
    if problem.buckets is not None and problem.buckets.any():
        return batches, spread_buckets(ranked, problem.buckets[batches.first_samples()], options.fair, key)
    if options.fair is not None:
        return batches, ranked.shuffled(ranked.fairest if options.fair else ranked.level, key)

    least_efficiency = ranked.level.efficiency - FAIRNESS_MAY_COST
    if ranked.fairest.efficiency < least_efficiency:
        around_outliers = batcher.batches_around_outliers(key)
        if around_outliers and around_outliers.ranked.level.efficiency >= least_efficiency:
            batches, ranked = around_outliers, around_outliers.ranked
    return batches, ranked.shuffled(ranked.compromise(least_efficiency), key)
