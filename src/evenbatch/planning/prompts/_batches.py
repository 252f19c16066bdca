"""Put one step's samples into batches that pay for each of their prompts once.

This is bin packing with set-up costs. For a number of turns, the batches are filled greedily (`_greedy.py`) and then
improved (`_local_search.py`). That is done with prompts divided only where they must be, and again with a cap on a
batch's cost, and the faster result is kept. The turns are the fewest for which that fits. The planner's own batches,
which pay for every copy of a prompt, always do.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from evenbatch._support.types import Floats, Ints
from evenbatch.planning._batches import Batcher, alone_and_samples
from evenbatch.planning._items import index_of
from evenbatch.planning._problem import Problem
from evenbatch.planning._sorting import order_of
from evenbatch.planning.prompts._answers import COST, COUNT, SIZE, Answers, Prompts
from evenbatch.planning.prompts._greedy import fill
from evenbatch.planning.prompts._local_search import improved

_EFFORT, _EFFORT_AN_ANSWER = 1_500_000, 100  # exchanges that a search looks at
_LEVEL = 0.99  # Batches this efficient are not worth dividing more prompts for.
_REPEATED = 0.05  # the share of a repeated prompt's cost that is charged on top of its time, to break near ties


def batches_sharing_prompts(problem: Problem, prompts: Prompts) -> tuple[Ints, Ints, Floats]:
    """Return the indices, offsets and costs of whole turns' worth of batches, in no order."""
    options, ranks = problem.options, problem.options.ranks
    alone, samples = alone_and_samples(problem, None)
    samples = np.arange(len(problem.sizes)) if samples is None else samples
    fitting = samples[: len(samples) - len(alone)]
    answers, unshared = prompts.answers(problem, fitting), Batcher(problem.restricted_to(fitting))

    def turns_for(batches: int) -> int:
        return options.turns_for(batches + len(alone))

    @cache
    def owners_in(turns: int) -> Ints | None:
        count = min(turns * ranks - len(alone), len(fitting))
        if count == len(fitting):
            return np.arange(count)
        return _fastest(answers, count, ranks, unshared)

    choices = range(turns_for(_lower_bound(answers)), turns_for(unshared.needed) + 1, options.batches_multiple_of)
    turns = choices[_first_that_fits(lambda choice: owners_in(choices[choice]) is not None, len(choices))]
    owners = np.append(owners_in(turns), turns * ranks - 1 - np.arange(len(alone)))  # type: ignore[arg-type]
    loads = prompts.answers(problem, samples).batch_loads(owners, turns * ranks)
    return samples[order_of(owners)], np.append(0, np.cumsum(loads[:, COUNT].astype(np.int64))), loads[:, COST]


def _lower_bound(answers: Answers) -> int:
    """The batches that the answers need, with each prompt as often as its answers fill a batch."""
    used = np.unique(answers.prompts)
    totals = np.bincount(answers.prompts, answers.loads[:, SIZE], len(answers.prompt_loads))[used]
    prompt_sizes = answers.prompt_loads[used, SIZE]
    copies = np.maximum(np.ceil(totals / np.maximum(answers.room - prompt_sizes, 1)), 1)
    by_size = (totals + copies * prompt_sizes).sum() / max(answers.room, 1)
    return max(math.ceil(by_size), math.ceil(len(answers.prompts) / answers.max_samples), int(len(used) > 0))


def _first_that_fits(fits: Callable[[int], bool], choices: int) -> int:
    """Exponential search from the first choice, then bisection. The last choice is known to fit."""
    failed, best, jump = -1, choices - 1, 1
    while best - failed > 1:
        choice = min(failed + jump, (failed + best) // 2)
        if fits(choice):
            best = choice
        else:
            failed, jump = choice, jump * 2 if choice else 1
    return best


def _fastest(answers: Answers, count: int, ranks: int, unshared: Batcher) -> Ints | None:
    """Each answer's batch, among `count` of them, or None if we find no way to fit them."""
    costliest_sample = float((answers.loads + answers.prompt_loads[answers.prompts])[:, COST].max())
    floor = costliest_sample if count <= ranks else 0.0
    best, least_time = None, math.inf

    def consider(start: Ints) -> float:
        """Keep the start's improvement if it is the best yet. Return its total cost."""
        nonlocal best, least_time
        owners = improved(answers, start, count, floor, _EFFORT + _EFFORT_AN_ANSWER * len(start))
        sizes, costs, counts = answers.batch_loads(owners, count).T
        time = np.sort(costs)[::-ranks].sum() * ranks + _REPEATED * costs.sum()
        fits = sizes.max() <= answers.room and 0 < counts.min() <= counts.max() <= answers.max_samples
        if fits and time < least_time:
            best, least_time = owners, time
        return float(costs.sum())

    total = consider(fill(answers, count, math.inf))
    if least_time * _LEVEL <= total * (1 + _REPEATED):
        return best
    for slack in (1.0, 1.02):  # dividing prompts raises the total, so the second cap is nearer the mark
        total = consider(fill(answers, count, max(total / count * slack, floor)))
    if unshared.needed <= count:
        consider(_unshared_owners(unshared, count))
    return best


def _unshared_owners(unshared: Batcher, count: int) -> Ints:
    items, offsets = unshared.laid_out(count, 0)
    return np.repeat(np.arange(count), np.diff(offsets))[order_of(index_of(items))]
