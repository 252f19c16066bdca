"""Default plans of real sizes. benchmarks/ measures the peers whose figures stand here."""

import math

import corpora
import numpy as np
import pytest
from measures import pairs_again, step_efficiency, steps_of, unfairness

import evenbatch as eb

LHOTSE_STEPS = {"librispeech_100": 117, "commonvoice_en": 115, "aishell1": 84, "ami_turns": 304}


@pytest.mark.parametrize("name", corpora.PADDED)
@pytest.mark.parametrize(("ranks", "least"), [(8, 0.985), (64, 0.98)])
def test_the_most_level_padded_plans_are_efficient_short_and_varied(real, name, ranks, least):
    sizes = real(name)
    first, second = (
        steps_of(eb.plan(sizes, 32 * sizes.mean(), ranks=ranks, epoch=epoch, fair=False)) for epoch in (0, 1)
    )
    assert min(step_efficiency(steps, sizes, "padded") for steps in (first, second)) >= least
    if ranks == 8 and name in LHOTSE_STEPS:
        assert len(first) <= LHOTSE_STEPS[name]
    if name != "ami_turns":  # its many short turns make batches that hold most of a size class
        assert pairs_again(first, second, len(sizes)) <= 0.25


@pytest.mark.parametrize("name", corpora.PADDED)
@pytest.mark.parametrize(("ranks", "least", "most"), [(8, 0.975, 5), (64, 0.97, 2)])
def test_default_padded_plans_are_fair_and_efficient(real, name, ranks, least, most):
    sizes = real(name)
    level, steps = (steps_of(eb.plan(sizes, 32 * sizes.mean(), ranks=ranks, fair=fair)) for fair in (False, None))
    if name == "ami_turns":  # a batch of its long turns is far from full, so fairness costs more
        least, most = 0.96, 0.75 * unfairness(level, sizes)
    assert step_efficiency(steps, sizes, "padded") >= least
    assert unfairness(steps, sizes) <= most


@pytest.mark.parametrize(("name", "budget", "ranks", "quadratic"), corpora.PACKED)
def test_packed_plans_are_efficient_short_varied_and_fair(real, name, budget, ranks, quadratic):
    sizes, options = real(name), {"layout": "packed", "ranks": ranks, "cost": eb.Cost(quadratic=quadratic)}
    first, second = (steps_of(eb.plan(sizes, budget, epoch=epoch, **options)) for epoch in (0, 1))
    assert len(first) <= math.ceil(1.01 * math.ceil(sizes.sum() / (budget * ranks)))
    assert pairs_again(first, second, len(sizes)) <= 0.05
    for steps in (first, second):
        assert step_efficiency(steps, sizes, "packed", quadratic) >= 0.99
        assert unfairness(steps, sizes) <= 2


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("budget", [2048, 4096, 8192])
@pytest.mark.parametrize("shuffles", [5, pytest.param(200, marks=pytest.mark.long)])
def test_every_shuffle_takes_the_same_number_of_steps(real, layout, budget, shuffles):
    sizes, lengths, orders = real("openchat"), set(), set()
    for seed in range(shuffles):
        plan = eb.plan(sizes, budget, layout=layout, ranks=8, seed=seed)
        held, starts, counts = sizes[plan.indices], plan.offsets[:-1], np.diff(plan.offsets)
        occupied = np.add.reduceat(held, starts) if layout == "packed" else np.maximum.reduceat(held, starts) * counts
        assert np.array_equal(np.sort(plan.indices), np.arange(len(sizes)))
        assert counts.min() > 0
        assert occupied.max() <= budget
        lengths.add(len(plan))
        orders.add(plan.indices.tobytes())
    assert (len(lengths), len(orders)) == (1, shuffles)
