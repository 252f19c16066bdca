"""Divide a step of a given size among the ranks: into how many turns, and batches of what size."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from evenbatch._support.checks import array_of, checked_sizes
from evenbatch._support.types import Floats
from evenbatch.planning._dimension import Dimension, budgets_of, columns_in, dimensions_of
from evenbatch.planning._options import MOST_SLOTS, Options, StepSize

FAIR_SLOTS = 4  # padded batches, from as many ranges of size, that train as well as a shuffle
MOST_LIFT = 1.1  # of the mean step, by samples that go alone
_LEAST_KEPT = 0.8  # of the mean step, when it is divided for fairness
_LEAST_PACKED, _LEAST_PADDED = 0.99, 0.95  # of the step, which more turns reach when other limits end batches first
_LEAST_STREAMED = 0.9  # of the step, in a stream, whose turns are fixed before its sizes are known
_SAMPLED = 1 << 18  # sizes that an estimate looks at
_ROUNDING = 1e-12

_Limits = tuple[float | None, ...]


def with_turns(options: Options, sizes: ArrayLike | None) -> Options:
    """Replace `step_budget` by the `accumulate` and the `batch_limit` that it stands for.

    With no `sizes`, as for a stream, the turns are the fewest, and `check_step_size` is left to the caller.
    """
    if options.step_budget is None:
        return options
    step = options.step_budget if isinstance(options.step_budget, StepSize) else StepSize(options.step_budget)
    sample = None if sizes is None else _sample_of(sizes)
    columns = max(columns_in(step.budget), columns_in(options.budget)) if sample is None else sample.shape[1]
    budgets = budgets_of("budget", options.budget, columns)
    step_budgets = budgets_of("step_budget", step.budget, columns)
    stepped = tuple(column for column, limit in enumerate(step_budgets) if limit)
    other_limits = step.samples is None and (options.max_samples or any(np.delete(np.array(budgets), stepped)))

    def divided(turns: int) -> Options:
        slots = turns * options.ranks
        max_samples = options.max_samples if step.samples is None else max(round(step.samples / slots), 1)
        limits = _batch_limits(step_budgets, budgets, slots)
        return replace(
            options,
            accumulate=turns,
            step_budget=None,
            batch_limit=limits if any(limits) else None,
            step_dimensions=stepped if other_limits else (),
            max_samples=max_samples,
        )

    fewest = _fewest_turns([*step_budgets, step.samples], [*budgets, options.max_samples], options.ranks)
    undivided = divided(fewest)
    if sample is None or not len(sample):
        return undivided
    _check_lift(undivided, sample)
    if undivided.step_dimensions:
        fewest = _turns_to_fill(divided, fewest, sample, len(sizes))  # type: ignore[arg-type]
        undivided = divided(fewest)
    if step.may_divide and _gains_by_dividing(undivided, sample):
        for parts in range(math.ceil(FAIR_SLOTS / undivided.slots), 1, -1):
            candidate = divided(fewest * parts)
            whole_samples = (step.samples or 0) % candidate.slots == 0
            if whole_samples and _sizes_allow(candidate, undivided, sample, len(sizes)):  # type: ignore[arg-type]
                return candidate
    return undivided


def check_step_size(options: Options, sizes: ArrayLike) -> None:
    """Refuse options from `with_turns` if samples of these sizes would make the steps too large or too small."""
    if options.batch_limit is None or not len(sample := _sample_of(sizes)):
        return
    _check_lift(options, sample)
    if options.step_dimensions and (share := _filled(options, sample)[0]) < _LEAST_STREAMED:
        raise ValueError(
            f"max_samples, or the budget of a dimension with no step_budget, ends the batches so early that a step "
            f"would hold {share:.0%} of step_budget. Raise that limit, or pass accumulate in place of step_budget."
        )


def _sample_of(sizes: ArrayLike) -> Floats:
    table = checked_sizes(array_of(sizes))
    return table[:: len(table) // _SAMPLED + 1].astype(np.float64)


def _fewest_turns(step_budgets: list[Any], budgets: list[Any], ranks: int) -> int:
    batches = max(
        (step / batch for step, batch in zip(step_budgets, budgets, strict=True) if step and batch), default=1
    )
    if batches > MOST_SLOTS:
        raise ValueError(
            f"step_budget is {batches:.3g} times the budget, and the limit is {MOST_SLOTS:,}. Lower step_budget."
        )
    return max(math.ceil(batches / ranks * (1 - _ROUNDING)), 1)


def _batch_limits(step_budgets: list[float | None], budgets: list[float | None], slots: int) -> _Limits:
    def limit(step_budget: float | None, budget: float | None) -> float | None:
        if step_budget is None or (budget is not None and step_budget / slots >= budget * (1 - _ROUNDING)):
            return budget
        return step_budget / slots

    return tuple(map(limit, step_budgets, budgets))


def _loads(dimensions: tuple[Dimension, ...], sample: Floats) -> Floats:
    """The share of a batch that each sample takes, as (dimensions, samples). Those over the budget are left out."""
    allowed = sample[(sample <= [dimension.largest for dimension in dimensions]).all(axis=1)]
    return np.array(
        [
            (dimension.rounded(sizes) if dimension.padded else sizes) / max(dimension.room * dimension.block, 1e-200)
            for dimension, sizes in zip(dimensions, allowed.T, strict=True)
        ]
    )


def _lift(options: Options, sample: Floats) -> float:
    """By what factor the samples that go alone make the mean step larger than if they fitted a batch."""
    loads = _loads(dimensions_of(options, sample), sample)
    alone = loads.max(axis=0) > 1
    if not alone.any():
        return 1.0
    return float(loads.sum(axis=1).max() / (alone.sum() + loads[:, ~alone].sum(axis=1).max()))


def _filled(options: Options, sample: Floats) -> tuple[float, float]:
    """Estimate the share of `step_budget` in the mean step, and the batches for each sample, under all the limits."""
    dimensions = dimensions_of(options, sample)
    loads = _loads(dimensions, sample)
    wanted = loads[list(options.step_dimensions)]
    if not wanted.any():
        return 1.0, 1.0
    taken = np.vstack([loads.clip(max=1), np.full(loads.shape[1], 1 / (options.max_samples or math.inf))])
    if any(dimension.padded for dimension in dimensions):  # a batch's samples are alike, so each meets its own limit
        batches = taken.max(axis=0).mean()
        return wanted.max(axis=0).mean() / batches, batches
    batches = taken.mean(axis=1).max()
    return wanted.mean(axis=1).max() / batches, batches


def _turns_to_fill(divided: Callable[[int], Options], fewest: int, sample: Floats, samples: int) -> int:
    """The fewest turns whose steps reach their size, though `max_samples` or another budget ends batches first."""
    options = divided(fewest)
    least = _LEAST_PADDED if "padded" in np.ravel(options.layout) else _LEAST_PACKED
    share, batches_a_sample = _filled(options, sample)
    if share >= least:
        return fewest
    all_in_one_step = math.ceil(batches_a_sample * samples / options.ranks)
    most = max(min(all_in_one_step, min(samples, MOST_SLOTS) // options.ranks), fewest)
    turns = bisect_left(range(most), True, fewest, key=lambda turns: _filled(divided(turns), sample)[0] >= least)
    return turns - 1 if turns > fewest and _filled(divided(turns), sample)[0] > MOST_LIFT else turns


def _check_lift(options: Options, sample: Floats) -> None:
    if (lift := _lift(options, sample)) <= MOST_LIFT:
        return
    limits = options.batch_limit or ()
    step_budgets = [None if limit is None else limit * options.slots for limit in limits]
    by = f" by {lift - 1:.0%}" if lift < 1e6 else ""
    remedy = "Use fewer ranks, or pass" if options.ranks > 1 else "Pass"
    raise ValueError(
        f"A step of {_shown(step_budgets)} leaves {_shown(list(limits))} for each of its {options.slots:,} batches. "
        f"So many samples are larger that the mean step would be over it{by}. {remedy} "
        f"step_budget={_shown(_least_step(options, step_budgets, sample))}, the least above it that works."
    )


def _least_step(options: Options, step_budgets: list[float | None], sample: Floats) -> list[float | None]:
    """Bisect for the least factor by which the step must grow, in as many turns. Any step of full batches works."""
    budgets, slots = budgets_of("budget", options.budget, len(step_budgets)), options.slots

    def grown(factor: float) -> list[float | None]:
        return [
            None if step is None else min(math.ceil(step * factor), (budget or math.inf) * slots)
            for step, budget in zip(step_budgets, budgets, strict=True)
        ]

    def works(factor: float) -> bool:
        return _lift(replace(options, batch_limit=_batch_limits(grown(factor), budgets, slots)), sample) <= MOST_LIFT

    low, high = 1.0, 2.0
    while not works(high):
        low, high = high, high * 2
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if works(middle) else (middle, high)
    return grown(high)


def _shown(budgets: list[float | None]) -> str:
    texts = ["None" if budget is None else f"{budget:.12g}" for budget in budgets]
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"


def _gains_by_dividing(options: Options, sample: Floats) -> bool:
    if not options.shuffle or options.fair is False:
        return False
    dimensions = dimensions_of(options, sample)
    return any(dimension.padded and np.ptp(sizes) for dimension, sizes in zip(dimensions, sample.T, strict=True))


def _sizes_allow(divided: Options, undivided: Options, sample: Floats, samples: int) -> bool:
    """Whether smaller batches keep about the same size of step, and leave no slot empty."""
    batches_a_sample = _batches_a_sample(divided, sample)
    kept = _batches_a_sample(undivided, sample) / undivided.slots / (batches_a_sample / divided.slots)
    fills_slots = MOST_LIFT * batches_a_sample * samples + divided.slots <= samples
    return fills_slots and kept >= _LEAST_KEPT and _lift(divided, sample) <= MOST_LIFT


def _batches_a_sample(options: Options, sample: Floats) -> float:
    """An estimate for padded batches, which takes each sample to share its batch with others of its size."""
    loads = _loads(dimensions_of(options, sample), sample).max(axis=0)
    counts = np.clip(np.floor((1 + _ROUNDING) / np.maximum(loads, 1e-200)), 1, options.max_samples)
    return float((1 / counts).mean()) if len(counts) else 1.0
