"""The planner, from top to bottom. docs/planner.md follows a dozen samples through it.

1. Check the arguments (`_options`, `_problem`), and sort the samples into classes of one size (`_size_classes`).
2. Fix the number of steps, with no seed (`padded/` or `packed/`).
3. Make exactly that many steps' worth of batches, with the epoch's key (the same two).
4. Group batches of like cost into steps, and shuffle those (`_steps`).

Only the number of slots is used here, not the ranks, so 8 × 1 and 2 × 4 take the same steps.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.checks import whole
from evenbatch._support.random import key_of
from evenbatch._support.types import Budget, Flags, Ints, Layout, Oversize
from evenbatch.planning._cost import Cost
from evenbatch.planning._items import index_of, indices_in_order, totals
from evenbatch.planning._options import Options
from evenbatch.planning._plan import Plan, Rows
from evenbatch.planning._problem import Problem, problem_of
from evenbatch.planning._size_classes import size_classes
from evenbatch.planning._steps import by_cost, by_cost_while_fair, drift_from_mean, shuffled_steps
from evenbatch.planning.packed._internal import PackedLayout
from evenbatch.planning.padded._internal import PaddedLayout


def plan(
    sizes: ArrayLike,
    budget: Budget = None,
    *,
    layout: Layout | Sequence[Layout] = "padded",
    ranks: int = 1,
    accumulate: int = 1,
    seed: int = 0,
    epoch: int = 0,
    cost: Cost | Sequence[Cost] | None = None,
    max_samples: int | None = None,
    shuffle: bool = True,
    jitter: float = 0.02,
    multiple_of: int | Sequence[int] = 1,
    oversize: Oversize = "error",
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
        seed: With `epoch`, picks the shuffle. Pass the same on every rank.
        epoch: The epoch to plan.
        cost: The time that a sample takes. By default its size, divided by the mean if there are several dimensions.
        max_samples: The most samples in a batch.
        shuffle: False gives the tightest plan, the same in every epoch.
        jitter: How far apart in size, as a fraction, padded batch-mates may be drawn.
        multiple_of: A padded length, or a packed row, is rounded up to this and still fits the budget.
        oversize: A sample over the budget is an "error", or is left out ("drop"), or gets a batch "alone".
    """
    options = Options.among(locals())
    return plan_epoch(problem_of(sizes, options), whole("epoch", epoch, least=0))


def pack(sizes: ArrayLike, capacity: Budget) -> Rows:
    """Pack samples into as few rows of `capacity` as we can, with no shuffle and no steps.

    >>> len(pack([3, 5, 2, 6, 4, 4], 8))
    3
    """
    problem = problem_of(sizes, Options(budget=capacity, layout="packed"), budget_name="capacity")
    if not len(problem.sizes):
        return Rows(np.empty(0, np.int64), np.zeros(1, np.int64))
    items, offsets = PackedLayout(
        size_classes(problem.sizes, problem.dimensions, None), slots=1, shuffle=False
    ).reference()
    return Rows(index_of(items), offsets)


def plan_epoch(problem: Problem, epoch: int, served: Flags | None = None) -> Plan:
    """Plan the samples that have not been `served`."""
    options, alone, left_out = problem.options, np.empty(0, np.int64), served
    if problem.over is not None:
        left_out = problem.over if served is None else problem.over | served
        if options.oversize == "alone":
            alone = np.flatnonzero(problem.over if served is None else problem.over & ~served)
    kept = None if left_out is None else np.flatnonzero(~left_out)

    key = key_of(options.seed, epoch) if options.shuffle else 0
    items, offsets, order = _steps(problem, kept, alone, key)
    indices, offsets = indices_in_order(items, offsets, order)
    del items
    if kept is not None:
        indices = np.concatenate([kept, alone])[indices]
    return Plan(indices, offsets, options.slots, problem)


def _steps(problem: Problem, kept: Ints | None, alone: Ints, key: int) -> tuple[Ints, Ints, Ints]:
    """Return items, the offsets of their batches, and the order that makes steps of those.

    The items number the `kept` samples, followed by those that go `alone`.
    """
    options = problem.options
    table, slots = problem.sizes if kept is None else problem.sizes[kept], options.slots
    items, offsets, paid, drift = np.empty(0, np.int64), np.zeros(1, np.int64), np.empty(0), []
    count = -(-len(alone) // slots) * slots
    if len(table):
        classes = size_classes(table, problem.dimensions, options.max_samples)
        padded = bool(classes.padded.any())
        layout = (
            PaddedLayout(classes, options.jitter, options.shuffle)
            if padded
            else PackedLayout(classes, slots, options.shuffle)
        )
        count = -(-(layout.wanted + len(alone)) // slots) * slots
        items, offsets = layout.batches(min(count - len(alone), len(table)), key)
        paid = totals(items, offsets, classes.costs, classes.padded) * classes.unit
        if options.shuffle and not padded:
            drift = drift_from_mean(classes, items, offsets)
    if not count:
        return items, offsets, np.empty(0, np.int64)

    if len(paid) < count:  # then come the oversize samples, and last the empty slots
        giants = problem.sizes[alone].astype(np.float64)
        giant_costs = sum(dimension.paid(sizes) for dimension, sizes in zip(problem.dimensions, giants.T, strict=True))
        items = np.append(items, len(table) + np.arange(len(alone)))
        offsets = np.append(offsets, np.minimum(len(table) + np.arange(1, count - len(paid) + 1), len(items)))
        drift = [np.pad(column, (0, count - len(paid))) for column in drift]
        paid = np.pad(np.append(paid, giant_costs), (0, count - len(paid) - len(alone)))

    order = by_cost_while_fair(paid, np.diff(offsets), drift, slots, key) if drift else by_cost(paid)
    return items, offsets, shuffled_steps(order, slots, key) if options.shuffle else order
