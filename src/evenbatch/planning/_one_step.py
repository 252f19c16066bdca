"""Plan samples that must all go into one update."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.checks import flag
from evenbatch._support.types import Budget, Floats, Ints, Labels, Layout, Oversize
from evenbatch.planning._batches import Batcher
from evenbatch.planning._cost import Cost
from evenbatch.planning._items import indices_in_order
from evenbatch.planning._options import ContextParallel, Options
from evenbatch.planning._plan import Plan
from evenbatch.planning._problem import Problem, problem_of
from evenbatch.planning._sorting import ascending
from evenbatch.planning.prompts._internal import Prompts, batches_sharing_prompts, prompts_of
from evenbatch.planning.split._internal import Blocks


def plan_step(
    sizes: ArrayLike,
    budget: Budget = None,
    *,
    layout: Layout | Sequence[Layout] = "padded",
    ranks: int = 1,
    cost: Cost | Sequence[Cost] | None = None,
    max_samples: int | None = None,
    multiple_of: int | Sequence[int] = 1,
    oversize: Oversize = "error",
    equal_counts: bool = False,
    min_batches: int = 1,
    batches_multiple_of: int = 1,
    prompts: Labels | None = None,
    prompt_sizes: ArrayLike | None = None,
    context_parallel: ContextParallel = 1,
) -> Plan:
    """Plan one step that holds every sample, in as few batches a rank as we can find.

    Every rank gets as many batches, and computes the same plan with no communication. A batch is empty only where there
    are too few samples to fill them all.

    >>> step = plan_step([3, 5, 2, 6, 4, 4, 8], budget=8, layout="packed", ranks=2)
    >>> len(step), len(list(step.batches(rank=1)))
    (1, 2)

    It takes the options of `evenbatch.plan` that do not concern an epoch or its shuffle, and these:

    Args:
        equal_counts: Give every rank the same number of samples. `ranks` must then divide their number.
        min_batches: The least number of batches for each rank.
        batches_multiple_of: A number that each rank's batches must divide by, such as a pipeline's stages.
        prompts: For each sample, a label for its prompt. A packed batch then pays for each of its prompts once, as
            `unpad` and `log_probs` compute it, and a prompt's answers stay together where that is faster.
        prompt_sizes: For each sample, the size of its prompt, which its own size includes.
    """
    problem = problem_of(sizes, Options.among(locals(), shuffle=False))
    shares_prompts = prompts is not None or prompt_sizes is not None
    asked = {
        "equal_counts": flag("equal_counts", equal_counts),
        "context_parallel": context_parallel != 1,
        "prompts": shares_prompts,
    }
    if len(names := [name for name, given in asked.items() if given]) > 1:
        raise ValueError(
            f"{names[0]} and {names[1]} both decide what a rank gets. Leave {names[0]} out, or {names[1]}."
        )
    if shares_prompts:
        return _sharing_prompts(problem, prompts_of(prompts, prompt_sizes, problem))
    planner = _in_equal_counts if equal_counts else _in_turns
    indices, offsets = Blocks(problem).planned(planner) if problem.options.block > 1 else planner(problem)
    return Plan(indices, offsets, len(offsets) - 1, problem)


def _in_turns(problem: Problem) -> tuple[Ints, Ints]:
    batcher = Batcher(problem)
    batcher.make_at_least(problem.options.turns_for(batcher.count) * problem.options.ranks)
    batches = batcher.with_level_turns(batcher.batches(0))
    ranked = batches.ranked
    return batches.in_order(ranked.order[_level_totals(ranked.costs.reshape(-1, ranked.slots))])


def _sharing_prompts(problem: Problem, prompts: Prompts) -> Plan:
    indices, offsets, costs = batches_sharing_prompts(problem, prompts)
    by_cost = ascending(-costs)
    order = by_cost[_level_totals(costs[by_cost].reshape(-1, problem.options.ranks))]
    return Plan(*indices_in_order(indices, offsets, order), len(order), problem, prompts)


def _level_totals(turns: Floats) -> Ints:
    """From the most uneven turn on, give the costliest batch to the idlest rank. Return the batches' order."""
    order, totals = np.empty(turns.shape, np.int64), np.zeros(turns.shape[1])
    for turn in np.argsort(turns[:, -1] - turns[:, 0], kind="stable").tolist():
        idlest = totals.argsort(kind="stable")
        totals[idlest] += turns[turn]
        order[turn, idlest] = np.arange(turn * len(totals), (turn + 1) * len(totals))
    return order.ravel()


def _in_equal_counts(problem: Problem) -> tuple[Ints, Ints]:
    """First plan one batch a rank, limited only in its count. Then plan each of those within the budget."""
    ranks, dropped = problem.options.ranks, problem.dropped
    samples = len(problem.sizes) - (0 if dropped is None else int(dropped.sum()))
    if samples % ranks:
        which = "samples" if dropped is None else "samples that fit"
        raise ValueError(
            f"equal_counts is set, but {samples:,} {which} do not divide among {ranks:,} "
            f"ranks. Pass a multiple of {ranks:,} samples, or leave equal_counts out."
        )
    if not samples:
        return _in_turns(problem)
    unlimited = tuple(replace(dimension, budget=None, ceiling=None, padded=False) for dimension in problem.dimensions)
    options = replace(problem.options, max_samples=samples // ranks)
    sharer = Batcher(replace(problem, dimensions=unlimited, options=options, over=None), dropped)
    shares = sharer.with_level_turns(sharer.batches(0)).in_order(np.arange(ranks))[0].reshape(ranks, -1)

    one_rank = replace(problem, options=replace(problem.options, ranks=1))
    batchers = [Batcher(one_rank.restricted_to(share)) for share in shares]
    turns = one_rank.options.turns_for(max(batcher.count for batcher in batchers))
    indices, counts = [], []
    for share, batcher in zip(shares, batchers, strict=True):
        batcher.make_at_least(turns)
        batches = batcher.batches(0)
        places, offsets = batches.in_order(batches.ranked.order)
        indices.append(share[places])
        counts.append(np.diff(offsets))
    by_turn = np.arange(ranks * turns).reshape(ranks, turns).T.ravel()
    return indices_in_order(np.concatenate(indices), np.append(0, np.cumsum(counts)), by_turn)
