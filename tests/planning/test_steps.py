"""Fair steps and level turns."""

import numpy as np
import pytest
from corpora import LONG_COST, long_tail

import evenbatch as eb

from support.oracle import AWKWARD, random_case

SIZES = np.random.default_rng(0).lognormal(5, 0.6, 50_000).clip(1, 1000).astype(int)


def by_step(plan, values):
    return np.add.reduceat(values[plan.indices], plan.offsets[: -1 : plan.slots])


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("cases", [100, pytest.param(2000, marks=pytest.mark.long)])
def test_the_default_costs_at_most_three_points_on_any_ranks(layout, cases):
    rng = np.random.default_rng(1)
    for _ in range(cases):
        sizes, budget, options = random_case(rng, rng.choice(list(AWKWARD)), layout)
        options |= {"ranks": int(rng.choice([2, 3, 4]))}
        level, default = (eb.plan(sizes, budget, **options | {"fair": fair}).stats() for fair in (False, None))
        assert default.step_efficiency >= level.step_efficiency - 0.03 - 1e-6


@pytest.mark.parametrize(("layout", "budget"), [("padded", 4096), ("padded", 1024), ("packed", 1000)])
def test_fairness_and_efficiency_are_traded_in_order(layout, budget):
    options = {"layout": layout, "ranks": 8, "cost": eb.Cost(quadratic=1 / 1000)}
    level, default, fair = (eb.plan(SIZES, budget, fair=one, **options).stats() for one in (False, None, True))
    assert level.step_efficiency >= default.step_efficiency >= fair.step_efficiency
    assert level.unfairness >= default.unfairness >= fair.unfairness
    assert fair.unfairness < level.unfairness / 2


def test_a_padded_step_takes_a_batch_from_each_range_of_sizes():
    plan = eb.plan(SIZES, 8192, ranks=4)
    means = np.array([SIZES[batch].mean() for batch in plan.batches()])
    quarters = np.argsort(np.argsort(means)).reshape(-1, 4) // len(plan)
    assert (np.sort(quarters) == np.arange(4)).all(axis=1).mean() > 0.95


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_one_rank_waits_for_nobody_and_so_takes_the_fairest_steps(layout):
    options = {"layout": layout, "accumulate": 4, "cost": eb.Cost(quadratic=1 / 100)}
    default, fairest = (eb.plan(SIZES, 1024, fair=fair, **options) for fair in (None, True))
    assert np.array_equal(default.indices, fairest.indices)


def test_without_shuffle_fair_changes_nothing():
    plans = [eb.plan(SIZES, 4096, ranks=4, shuffle=False, fair=fair) for fair in (False, None, True)]
    assert len({plan.indices.tobytes() for plan in plans}) == 1


def test_steps_of_one_batch_take_turns_through_the_sizes():
    orders = []
    for epoch in (0, 1):
        plan = eb.plan(SIZES, 4096, epoch=epoch)
        orders.append(np.argsort(np.argsort(by_step(plan, SIZES) / np.diff(plan.offsets))))
        quarters = (orders[-1] * 4 // len(plan))[: len(plan) // 4 * 4].reshape(-1, 4)
        assert (np.sort(quarters) == np.arange(4)).all(axis=1).mean() > 0.98
    assert abs(np.corrcoef(*orders)[0, 1]) < 0.25


@pytest.mark.parametrize(("ranks", "accumulate"), [(2, 4), (3, 2), (2, 3), (4, 3)])
def test_no_other_order_of_a_steps_batches_has_more_level_turns(ranks, accumulate):
    plan = eb.plan(SIZES, 1024, ranks=ranks, accumulate=accumulate, fair=True)
    paid = np.array([len(batch) * SIZES[batch].max() for batch in plan.batches()]).reshape(len(plan), -1)
    assert paid.reshape(-1, ranks).max(axis=1).sum() == np.sort(paid).reshape(-1, ranks).max(axis=1).sum()
    assert 0.4 < (paid[:, 0] >= paid[:, ranks - 1]).mean() < 0.7  # the first rank is not always the slowest


@pytest.mark.parametrize(("ranks", "least"), [(8, 0.96), (64, 0.96), (1024, 0.86)])
def test_long_contexts_are_level_and_the_short_samples_are_a_fair_draw(ranks, least):
    sizes = long_tail(7.5, 1.5, 131_072)
    plan = eb.plan(sizes, 131_072, layout="packed", ranks=ranks, cost=LONG_COST)
    assert np.array_equal(np.sort(plan.indices), np.arange(len(sizes)))
    assert np.add.reduceat(sizes[plan.indices], plan.offsets[:-1]).max() <= 131_072
    assert plan.stats().step_efficiency >= least
    short = sizes < 13_000
    counts, sums = by_step(plan, short.astype(int)), by_step(plan, short * sizes)
    errors = (sums - counts * sizes[short].mean())[counts > 0] / np.sqrt(counts[counts > 0]) / sizes[short].std()
    assert errors.std() < 2.5  # 1 under a plain shuffle


def test_there_is_no_cliff_as_the_budget_grows():
    sizes = long_tail(7, 1.2, 32_768)
    for budget in (32_768, 35_000, 36_000, 40_000, 50_000, 65_536, 100_000, 200_000):
        assert eb.plan(sizes, budget, layout="packed", ranks=64, cost=LONG_COST).stats().step_efficiency >= 0.96


def test_a_column_with_no_budget_gives_each_sample_its_own_cost():
    own = np.random.default_rng(1).exponential(1, len(SIZES))
    options = {"layout": "packed", "ranks": 8, "cost": [eb.Cost(linear=0), eb.Cost()]}
    plan = eb.plan(np.column_stack([SIZES, own]), [4096, None], **options)
    paid = np.add.reduceat(own[plan.indices], plan.offsets[:-1]).reshape(-1, 8)
    assert own.sum() / (8 * paid.max(axis=1).sum()) > 0.96
