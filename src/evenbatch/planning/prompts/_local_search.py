"""Improve batches that share prompts, by exchanges between pairs of them.

What moves is a *unit*: one answer, or all that a batch has of one prompt. An exchange is made if it brings the pair
closer to its limits, or else lowers the cost of the costlier batch by more than any prompt that it repeats is worth.
"""

from typing import NamedTuple

import numpy as np

from evenbatch._support.kernels import helper, in_place_kernel
from evenbatch._support.random import draw
from evenbatch._support.types import Floats, Ints
from evenbatch.planning.prompts._answers import COST, COUNT, SIZE, Answers

_UNITS = 32  # of each kind in a batch, that an exchange looks at
_PARTNERS, _REPAIR_PARTNERS = 15, 128
_TOTAL_WEIGHT = 0.125  # of the pair's total cost, beside the costlier batch's
_GAIN = 1e-4  # the least that an exchange must save, as a fraction
_WHOLE_PROMPT = -1


class _Batches(NamedTuple):
    """Each batch's answers are a linked list."""

    heads: Ints
    following: Ints
    loads: Floats  # (batches, 3)


class _Pair(NamedTuple):
    """The two batches in hand. Each array's first axis is the side, and each side's unit 0 is nothing."""

    by_prompt: Floats  # (2, prompts, 3) the load of its answers to each prompt
    prompts: Ints  # (2, units)
    members: Ints  # (2, units) the answer, or `_WHOLE_PROMPT`
    loads: Floats  # (2, units, 3) without the prompt
    leaving: Floats  # with the prompt, if no other answer to it stays
    entering: Floats  # with the prompt, if the other batch lacks it


def improved(answers: Answers, owners: Ints, count: int, floor: float, effort: int) -> Ints:
    """Return each answer's new batch. Costs under `floor` need no lowering. `effort` is the exchanges to look at."""
    batches = _Batches(np.full(count, -1), np.empty(len(owners), np.int64), answers.batch_loads(owners, count))
    units = 2 * _UNITS + 1
    pair = _Pair(
        np.zeros((2, len(answers.prompt_loads), 3)),
        *np.full((2, 2, units), -1),
        *np.zeros((3, 2, units, 3)),
    )
    owners = owners.copy()
    _search(answers, batches, pair, owners, floor, effort)
    return owners


@in_place_kernel
def _search(answers: Answers, batches: _Batches, pair: _Pair, owners: Ints, floor: float, effort: int) -> None:
    """Go over the batches again and again, while that helps."""
    heads, following, loads = batches
    for answer in range(len(owners)):
        following[answer], heads[owners[answer]] = heads[owners[answer]], answer
    gained = True
    while gained and effort > 0:
        gained = False
        for batch in range(len(heads)):
            other = draw(0, effort + batch, len(heads))
            for tried in range(min(len(heads), _REPAIR_PARTNERS)):
                over = _excess(answers, loads[batch, SIZE], loads[batch, COUNT])
                if effort < 0 or (tried > _PARTNERS and not over):
                    break
                other = other + 1 if other + 1 < len(heads) else 0
                if other != batch and (over or loads[batch, COST] > loads[other, COST] * (1 + _GAIN)):
                    looked = _exchange(answers, batches, pair, owners, batch, other, floor, effort)
                    effort -= abs(looked)
                    gained |= looked > 0


@helper
def _exchange(
    answers: Answers, batches: _Batches, pair: _Pair, owners: Ints, first: int, second: int, floor: float, salt: int
) -> int:
    """Make the best exchange of a unit for a unit, or for nothing. Return the work done, negated if none was made."""
    loads = batches.loads
    for side in range(2):
        _tally(answers, batches, pair, side, second if side else first, 1.0)
    first_units = _list_units(answers, batches, pair, 0, first, salt)
    second_units = _list_units(answers, batches, pair, 1, second, salt)

    least_excess = least_time = np.inf
    given = taken = 0
    for give in range(first_units):
        for take in range(second_units):
            first_count, second_count = _after(loads, pair, first, second, give, take, COUNT)
            first_size, second_size = _after(loads, pair, first, second, give, take, SIZE)
            excess = _excess(answers, first_size, first_count) + _excess(answers, second_size, second_count)
            if excess <= least_excess and first_count and second_count:
                first_cost, second_cost = _after(loads, pair, first, second, give, take, COST)
                time = max(first_cost, second_cost, floor) + _TOTAL_WEIGHT * (first_cost + second_cost)
                if excess < least_excess or time < least_time * (1 - _GAIN):
                    least_excess, least_time, given, taken = excess, time, give, take

    for side in range(2):
        _tally(answers, batches, pair, side, second if side else first, 0.0)
    work = first_units * second_units + int(loads[first, COUNT] + loads[second, COUNT])
    if not (given or taken):
        return -work
    for column in range(3):
        loads[first, column], loads[second, column] = _after(loads, pair, first, second, given, taken, column)
    _mark(answers, batches, pair, owners, 0, given, first, second)
    _mark(answers, batches, pair, owners, 1, taken, second, first)
    _relink(batches, owners, first, second)
    return work


@helper
def _after(
    loads: Floats, pair: _Pair, first: int, second: int, give: int, take: int, column: int
) -> tuple[float, float]:
    """The two batches' loads in one column, after an exchange."""
    if pair.prompts[0, give] == pair.prompts[1, take]:  # both keep the prompt
        moved = pair.loads[0, give, column] - pair.loads[1, take, column]
        return loads[first, column] - moved, loads[second, column] + moved
    return (
        loads[first, column] - pair.leaving[0, give, column] + pair.entering[1, take, column],
        loads[second, column] - pair.leaving[1, take, column] + pair.entering[0, give, column],
    )


@helper
def _excess(answers: Answers, size: float, count: float) -> float:
    return max(size - answers.room, 0.0) + max(count - answers.max_samples, 0.0) * 2.0**32


@helper
def _tally(answers: Answers, batches: _Batches, pair: _Pair, side: int, batch: int, keep: float) -> None:
    """Add up a batch's answers by prompt, or with `keep` at 0 clear those sums."""
    answer = batches.heads[batch]
    while answer >= 0:
        prompt = answers.prompts[answer]
        for column in range(3):
            total = pair.by_prompt[side, prompt, column] + answers.loads[answer, column]
            pair.by_prompt[side, prompt, column] = total * keep
        answer = batches.following[answer]


@helper
def _list_units(answers: Answers, batches: _Batches, pair: _Pair, side: int, batch: int, salt: int) -> int:
    """Write some of a batch's answers as units, and each of their prompts as another. Return how many there are."""
    stride = int(batches.loads[batch, COUNT] - 1) // _UNITS + 1
    answer, skip, units = batches.heads[batch], salt % stride, 1
    while answer >= 0:
        if skip % stride == 0:
            prompt = answers.prompts[answer]
            count, listed = pair.by_prompt[side, prompt, COUNT], False
            for unit in range(units):
                listed |= pair.prompts[side, unit] == prompt
            for whole in range(1 if listed or count == 1 else 2):
                pair.prompts[side, units], pair.members[side, units] = prompt, _WHOLE_PROMPT if whole else answer
                for column in range(3):
                    load = pair.by_prompt[side, prompt, column] if whole else answers.loads[answer, column]
                    set_up = answers.prompt_loads[prompt, column]
                    pair.loads[side, units, column] = load
                    pair.leaving[side, units, column] = load + (set_up if whole or count == 1 else 0.0)
                    pair.entering[side, units, column] = load + (
                        0.0 if pair.by_prompt[1 - side, prompt, COUNT] else set_up
                    )
                units += 1
        answer, skip = batches.following[answer], skip + 1
    return units


@helper
def _mark(
    answers: Answers, batches: _Batches, pair: _Pair, owners: Ints, side: int, unit: int, source: int, target: int
) -> None:
    """Give a unit's answers their new owner, and leave the lists as they are."""
    answer, member = batches.heads[source], pair.members[side, unit]
    while answer >= 0:
        if member == answer or (member == _WHOLE_PROMPT and answers.prompts[answer] == pair.prompts[side, unit]):
            owners[answer] = target
        answer = batches.following[answer]


@helper
def _relink(batches: _Batches, owners: Ints, first: int, second: int) -> None:
    heads, following, _ = batches
    old_heads = heads[first], heads[second]
    heads[first] = heads[second] = -1
    for answer in old_heads:
        while answer >= 0:
            after = following[answer]
            following[answer], heads[owners[answer]] = heads[owners[answer]], answer
            answer = after
