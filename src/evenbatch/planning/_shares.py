"""Reorder a plan's batches so that each step, and each run of steps, holds every source's share.

A batch's *excess* is what it holds of each source, less that source's share of the batch. Steps are fixed one by one,
to keep the running sum of the excess near zero, as error diffusion does. The best of the next few steps goes first. It
then exchanges batches with later steps, but only for ones that are alike, so the steps stay as level and as fair as the
planner made them.
"""

from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import in_place_kernel
from evenbatch._support.random import key_of, permutation
from evenbatch._support.types import Floats, Ints
from evenbatch.planning._items import indices_in_order
from evenbatch.planning._plan import Plan
from evenbatch.planning._problem import Problem

_SOURCES = 32  # The smaller ones beyond these count as one.
_STEPS = 32  # among which the next is chosen
_RADIUS = 96  # batches on each side, in order of likeness, that one may be exchanged for
_TOLERANCES = [0.02, 0.01, 0.004]  # in cost. The first that loses little enough time is used.
_MAY_COST = 0.008


class _Neighbours(NamedTuple):
    """Which batches may be exchanged."""

    line: Ints  # the batches, in order of likeness
    in_line: Ints  # each batch's place in that
    radius: int  # the most places between the two
    tolerance: float  # the most that their costs may differ, as a fraction


def with_even_shares(plan: Plan, problem: Problem, sources: Ints, amounts: Floats) -> Plan:
    """`sources` and `amounts` hold each sample's source, and what it adds to that source's share. Linear."""
    totals, batches = np.bincount(sources, amounts), len(plan.offsets) - 1
    if np.count_nonzero(totals) < 2 or len(plan) < 2:
        return plan
    columns = np.minimum(np.argsort(np.argsort(-totals, kind="stable")), _SOURCES)
    width, counts = int(columns.max()) + 1, np.diff(plan.offsets)
    cells = np.repeat(np.arange(batches) * width, counts) + columns.astype(np.uint8)[sources].take(plan.indices)
    contents = np.bincount(cells, amounts.take(plan.indices), batches * width).reshape(batches, width)
    excess = contents - contents.sum(axis=1, keepdims=True) * (contents.sum(axis=0) / contents.sum())

    costs, means = _costs_and_means(plan, problem, counts)
    if any(dimension.padded for dimension in problem.dimensions):
        line, radius, tolerances = np.argsort(means, kind="stable"), min(_RADIUS, batches // 32), _TOLERANCES[-1:]
    else:  # any packed batch is a fair draw
        line, radius = permutation(batches, key_of("line")), max(min(256 // plan.slots, 32), 6)
        tolerances = _TOLERANCES[-1:] if problem.options.fair is False else _TOLERANCES
    for tolerance in tolerances:
        order = np.arange(batches)
        neighbours = _Neighbours(line, np.argsort(line), radius, tolerance)
        _diffuse_excess(excess, costs, neighbours, plan.slots, order, order.copy(), np.zeros(width))
        if _time(costs[order], plan.slots) <= _time(costs, plan.slots) * (1 + _MAY_COST):
            break
    return Plan(*indices_in_order(plan.indices.copy(), plan.offsets.copy(), order), plan.slots, problem)


def _time(costs: Floats, slots: int) -> float:
    return float(costs.reshape(-1, slots).max(axis=1).sum())


def _costs_and_means(plan: Plan, problem: Problem, counts: Ints) -> tuple[Floats, Floats]:
    """Each batch's cost, and its mean size in the first dimension. No batch is empty."""
    columns, starts = problem.sizes.take(plan.indices, axis=0).T.astype(np.float64), plan.offsets[:-1]
    costs = [
        counts * dimension.sample_cost(np.maximum.reduceat(sizes, starts))
        if dimension.padded
        else np.add.reduceat(dimension.cost(sizes), starts)
        for dimension, sizes in zip(problem.dimensions, columns, strict=True)
    ]
    return np.add.reduce(costs), np.add.reduceat(columns[0], starts) / counts


@in_place_kernel
def _diffuse_excess(
    excess: Floats, costs: Floats, neighbours: _Neighbours, slots: int, order: Ints, at: Ints, run: Floats
) -> None:
    """Permute `order`, and keep `at` its inverse. `run` is the running sum."""
    line, in_line, radius, tolerance = neighbours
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
            batch = best = order[here]
            for near in range(max(in_line[batch] - radius, 0), min(in_line[batch] + radius + 1, len(line))):
                other = line[near]
                if at[other] >= start + slots and abs(costs[other] - costs[batch]) <= tolerance * costs[batch]:
                    distance = 0.0
                    for source in range(len(run)):
                        distance += (run[source] + excess[other, source] - excess[batch, source]) ** 2
                    if distance < least:
                        best, least = other, distance
            for source in range(len(run)):
                run[source] += excess[best, source] - excess[batch, source]
            there = at[best]
            order[here], order[there], at[best], at[batch] = best, batch, here, there
