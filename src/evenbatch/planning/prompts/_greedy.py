"""Fill batches greedily, a prompt at a time, at about log(batches) steps an answer.

This is longest-processing-time scheduling with set-up costs. The prompt with the most cost left goes to the cheapest
batch, with as many of its answers as fit. The rest of it waits its turn again.
"""

import heapq
from bisect import bisect_right

import numpy as np

from evenbatch._support.types import Ints
from evenbatch.planning.prompts._answers import COST, SIZE, Answers


def fill(answers: Answers, batches: int, cap: float) -> Ints:
    """Return each answer's batch. None is empty. One is over its limits or the `cap` on cost only by last resort."""
    sizes, costs = answers.loads[:, SIZE].tolist(), answers.loads[:, COST].tolist()
    prompt_loads = answers.prompt_loads.tolist()
    left: dict[int, list[int]] = {}  # each prompt's answers, from the shortest up
    order = np.argsort(answers.loads[:, SIZE], kind="stable")
    for answer, prompt in zip(order.tolist(), answers.prompts[order].tolist(), strict=True):
        left.setdefault(prompt, []).append(answer)
    totals = np.bincount(answers.prompts, answers.loads[:, COST], len(prompt_loads)) + answers.prompt_loads[:, COST]
    waiting = sorted((-float(totals[prompt]), prompt) for prompt in left)
    cheapest = [(False, 0.0, 0, 0.0, batch) for batch in range(batches)]
    placed: set[tuple[int, int]] = set()
    owners, unplaced, empty = np.empty(len(sizes), np.int64), len(sizes), batches

    while waiting:
        negated_total, prompt = heapq.heappop(waiting)
        _, cost, count, size, batch = cheapest[0]
        queue, empty = left[prompt], empty - (not count)
        if (batch, prompt) not in placed:
            placed.add((batch, prompt))
            size, cost = size + prompt_loads[prompt][SIZE], cost + prompt_loads[prompt][COST]
        place = len(queue) - 1  # the longest goes in whether it fits or not, as there is no better batch for it
        while place >= 0:
            answer = queue.pop(place)
            owners[answer], unplaced = batch, unplaced - 1
            size, cost, count = size + sizes[answer], cost + costs[answer], count + 1
            negated_total += costs[answer]
            if count >= answers.max_samples or unplaced <= empty:
                break
            fit_room = bisect_right(queue, answers.room - size, key=sizes.__getitem__)
            place = bisect_right(queue, cap - cost, hi=fit_room, key=costs.__getitem__) - 1
        heapq.heapreplace(cheapest, (count >= answers.max_samples, cost, count, size, batch))
        if queue:
            heapq.heappush(waiting, (negated_total, prompt))
    return owners
