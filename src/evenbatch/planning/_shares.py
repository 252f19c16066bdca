"""Reorder a plan's batches so that each step, and each run of steps, holds every source's share.

A batch's *excess* is what it holds of each source, less that source's share of the batch. Steps are settled one by one,
to keep the running sum of the excess near zero. The best of the next few steps goes first. It then exchanges batches
with later steps, but only for ones that are alike, so the steps stay as level and as fair as the planner made them.
"""

import numpy as np

from evenbatch._support.kernels import in_place_kernel
from evenbatch._support.random import key_of, permutation
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import indices_in_order
from evenbatch.planning._plan import Plan
from evenbatch.planning._problem import Problem

_SOURCES = 32  # The smaller ones beyond these count as one.
_STEPS = 32  # among which the next is chosen
_REACH = 96  # batches on each side, in order of likeness, that one may be exchanged for
_ALIKE = [0.02, 0.01, 0.004]  # in cost. The first that loses little enough time is used.
_MAY_COST = 0.008


def with_even_shares(plan: Plan, problem: Problem, sources: Ints, amounts: Floats) -> Plan:
    """`sources` and `amounts` hold each sample's source, and what it adds to that source's share. Linear."""
    totals, batches = np.bincount(sources, amounts), len(plan.offsets) - 1
    if np.count_nonzero(totals) < 2 or len(plan) < 2:
        return plan
    columns = np.minimum(np.argsort(np.argsort(-totals, kind="stable")), _SOURCES)
    width, counts = int(columns.max()) + 1, np.diff(plan.offsets)
    cells = np.repeat(np.arange(batches) * width, counts) + columns.astype(np.uint8)[sources].take(plan.indices)
    held = np.bincount(cells, amounts.take(plan.indices), batches * width).reshape(batches, width)
    excess = held - held.sum(axis=1, keepdims=True) * (held.sum(axis=0) / held.sum())

    paid, means = _costs_and_means(plan, problem, counts)
    if any(dimension.padded for dimension in problem.dimensions):
        line, reach, tolerances = np.argsort(means, kind="stable"), min(_REACH, batches // 32), _ALIKE[-1:]
    else:  # any packed batch is a fair draw
        line, reach = permutation(batches, key_of("line")), max(min(256 // plan.slots, 32), 6)
        tolerances = _ALIKE[-1:] if problem.options.fair is False else _ALIKE
    for alike in tolerances:
        order = np.arange(batches)
        _settle(excess, paid, alike, line, np.argsort(line), plan.slots, reach, order, order.copy(), np.zeros(width))
        before, after = (one.reshape(-1, plan.slots).max(axis=1).sum() for one in (paid, paid[order]))
        if after <= before * (1 + _MAY_COST):
            break
    return Plan(*indices_in_order(plan.indices.copy(), plan.offsets.copy(), order), plan.slots, problem)


def _costs_and_means(plan: Plan, problem: Problem, counts: Ints) -> tuple[Floats, Floats]:
    """Each batch's cost, and its mean size in the first dimension. No batch is empty."""
    columns, starts = problem.sizes.take(plan.indices, axis=0).T.astype(np.float64), plan.offsets[:-1]
    costs = [
        counts * one.paid(np.maximum.reduceat(sizes, starts))
        if one.padded
        else np.add.reduceat(one.cost(sizes), starts)
        for one, sizes in zip(problem.dimensions, columns, strict=True)
    ]
    return np.add.reduce(costs), np.add.reduceat(columns[0], starts) / counts


@in_place_kernel
def _settle(
    excess: Floats,
    paid: Floats,
    alike: float,
    line: Ints,
    in_line: Ints,
    slots: int,
    reach: int,
    order: Ints,
    at: Ints,
    run: Floats,
) -> None:
    """Permute `order`, and keep `at` its inverse. `run` is the running sum."""
    for start in range(0, len(order), slots):
        best, least = start, np.inf
        for other in range(start, min(start + _STEPS * slots, len(order)), slots):
            distance = 0.0
            for source in range(len(run)):
                total = run[source]
                for slot in range(slots):
                    total += excess[order[other + slot], source]
                distance += total * total
            if distance < least:
                best, least = other, distance
        for slot in range(slots):
            here, there = start + slot, best + slot
            order[here], order[there] = order[there], order[here]
            at[order[here]], at[order[there]] = here, there
            for source in range(len(run)):
                run[source] += excess[order[here], source]

        for here in range(start, start + slots):
            own = best = order[here]
            for near in range(max(in_line[own] - reach, 0), min(in_line[own] + reach + 1, len(line))):
                other = line[near]
                if at[other] >= start + slots and abs(paid[other] - paid[own]) <= alike * paid[own]:
                    distance = 0.0
                    for source in range(len(run)):
                        distance += (run[source] + excess[other, source] - excess[own, source]) ** 2
                    if distance < least:
                        best, least = other, distance
            for source in range(len(run)):
                run[source] += excess[best, source] - excess[own, source]
            there = at[best]
            order[here], order[there], at[best], at[own] = best, own, here, there
