"""The planner, from top to bottom.

1. Check the arguments (`_request`), and sort the samples into kinds of one size (`_kinds`).
2. Fix the number of steps, with no seed (`_padded` or `_packed`).
3. Make exactly that many steps' worth of batches, with the epoch's key (the same two).
4. Group batches of like cost into steps, and shuffle those (`_steps`).

Only the number of slots is known here, not the ranks, so 8 × 1 and 2 × 4 take the same steps.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.checks import whole
from evenbatch._support.random import key_of
from evenbatch._support.types import Budget, Flags, Ints, Layout, Oversize
from evenbatch.planning._cost import Cost
from evenbatch.planning._kinds import kinds_of
from evenbatch.planning._packed import Packed
from evenbatch.planning._padded import Padded
from evenbatch.planning._plan import Plan, Rows
from evenbatch.planning._request import Request, checked_request
from evenbatch.planning._steps import by_cost, by_cost_while_fair, drift_from_mean, shuffled_steps
from evenbatch.planning._tickets import INDEX, indices_in_order, totals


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
    epoch = whole("epoch", epoch, least=0)
    request = checked_request(
        sizes,
        budget,
        layout=layout,
        ranks=ranks,
        accumulate=accumulate,
        seed=seed,
        cost=cost,
        max_samples=max_samples,
        shuffle=shuffle,
        jitter=jitter,
        multiple_of=multiple_of,
        oversize=oversize,
    )
    return plan_epoch(request, epoch)


def pack(sizes: ArrayLike, capacity: Budget) -> Rows:
    """Pack samples into as few rows of `capacity` as we can, with no shuffle and no steps.

    >>> len(pack([3, 5, 2, 6, 4, 4], 8))
    3
    """
    request = checked_request(sizes, capacity, layout="packed", budget_name="capacity")
    if not len(request.sizes):
        return Rows(np.empty(0, np.int64), np.zeros(1, np.int64))
    tickets, offsets = Packed(kinds_of(request.sizes, request.dimensions, None), slots=1, shuffle=False).tightest()
    tickets &= INDEX
    return Rows(tickets, offsets)


def plan_epoch(request: Request, epoch: int, served: Flags | None = None) -> Plan:
    """Plan the samples that have not been `served`."""
    alone = np.empty(0, np.int64)
    left_out = served
    if request.over is not None:
        left_out = request.over if served is None else request.over | served
        if not request.drop:
            alone = np.flatnonzero(request.over if served is None else request.over & ~served)
    kept = None if left_out is None else np.flatnonzero(~left_out)

    key = key_of(request.seed, epoch) if request.shuffle else 0
    tickets, offsets, order = _steps(request, kept, alone, key)
    indices, offsets = indices_in_order(tickets, offsets, order)
    del tickets
    if kept is not None:
        indices = np.concatenate([kept, alone])[indices]
    return Plan(indices, offsets, request.slots, request)


def _steps(request: Request, kept: Ints | None, alone: Ints, key: int) -> tuple[Ints, Ints, Ints]:
    """Return tickets, the offsets of their batches, and the order that makes steps of those.

    The tickets number the `kept` samples, followed by those that go `alone`.
    """
    table, slots = request.sizes if kept is None else request.sizes[kept], request.slots
    tickets, offsets, paid, drift = np.empty(0, np.int64), np.zeros(1, np.int64), np.empty(0), []
    count = -(-len(alone) // slots) * slots
    if len(table):
        kinds = kinds_of(table, request.dimensions, request.max_samples)
        padded = bool(kinds.padded.any())
        layout = Padded(kinds, request.jitter, request.shuffle) if padded else Packed(kinds, slots, request.shuffle)
        count = -(-(layout.wanted + len(alone)) // slots) * slots
        tickets, offsets = layout.batches(min(count - len(alone), len(table)), key)
        paid = totals(tickets, offsets, kinds.costs, kinds.padded) * kinds.unit
        if request.shuffle and not padded:
            drift = drift_from_mean(kinds, tickets, offsets)
    if not count:
        return tickets, offsets, np.empty(0, np.int64)

    if len(paid) < count:  # then come the oversize samples, and last the empty slots
        giants = request.sizes[alone].astype(np.float64)
        giant_costs = sum(dimension.paid(sizes) for dimension, sizes in zip(request.dimensions, giants.T, strict=True))
        tickets = np.append(tickets, len(table) + np.arange(len(alone)))
        offsets = np.append(offsets, np.minimum(len(table) + np.arange(1, count - len(paid) + 1), len(tickets)))
        drift = [np.pad(column, (0, count - len(paid))) for column in drift]
        paid = np.pad(np.append(paid, giant_costs), (0, count - len(paid) - len(alone)))

    order = by_cost_while_fair(paid, np.diff(offsets), drift, slots, key) if drift else by_cost(paid)
    return tickets, offsets, shuffled_steps(order, slots, key) if request.shuffle else order
