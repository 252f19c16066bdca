"""The six guarantees of docs/planning.md."""

import random
import zlib
from itertools import permutations

import numba
import numpy as np
import pytest
from measures import pairs_again, steps_of

import evenbatch as eb

from support.oracle import AWKWARD, batches_of, check, random_case

pytestmark = pytest.mark.parametrize("layout", ["padded", "packed"])


def lengths(samples, seed=0):
    return np.random.default_rng(seed).lognormal(5, 0.6, samples).clip(1, 1000).astype(int)


@pytest.mark.parametrize("shape", AWKWARD)
@pytest.mark.parametrize("cases", [15, pytest.param(200, marks=pytest.mark.long)])
def test_every_plan_is_whole_within_budget_and_as_long_in_any_epoch(layout, shape, cases):
    rng = np.random.default_rng(zlib.crc32(f"{layout} {shape}".encode()))
    for _ in range(cases):
        sizes, budget, options = random_case(rng, shape, layout)
        plan = eb.plan(sizes, budget, **options)
        check(plan, sizes, budget, **options)
        for seed in range(3):
            assert len(eb.plan(sizes, budget, **options | {"seed": seed, "epoch": 7 + seed})) == len(plan)
        assert len(eb.plan(sizes, budget, **options | {"fair": not options["fair"]})) == len(plan)
        merged = eb.plan(sizes, budget, **options | {"ranks": 1, "accumulate": plan.slots})
        assert len(merged) == len(plan)
        assert options["fair"] is None or batches_of(merged) == batches_of(plan)


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float64])
def test_a_large_plan_is_whole_and_the_same_on_any_number_of_threads(layout, dtype, monkeypatch):
    sizes = np.random.default_rng(0).uniform(0, 500, 1_200_000).astype(dtype)
    plans = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", threads)
        plans.append(eb.plan(sizes, 4096, layout=layout, ranks=8))
    first, *others = plans
    assert all(np.array_equal(first.indices, plan.indices) for plan in others)
    assert all(np.array_equal(first.offsets, plan.offsets) for plan in others)
    assert np.array_equal(np.sort(first.indices), np.arange(len(sizes)))
    held, starts, counts = sizes[first.indices].astype(float), first.offsets[:-1], np.diff(first.offsets)
    occupied = np.add.reduceat(held, starts) if layout == "packed" else np.maximum.reduceat(held, starts) * counts
    assert counts.min() > 0
    assert occupied.max() <= 4096
    level = eb.plan(sizes, 4096, layout=layout, ranks=8, fair=False).stats().step_efficiency
    assert level > 0.98
    assert first.stats().step_efficiency >= level - 0.03


def test_global_random_state_is_neither_read_nor_changed(layout):
    plans = []
    for seed in (1, 2):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        plans.append(batches_of(eb.plan(lengths(500), 2000, layout=layout, ranks=2)))
        assert random.random() == random.Random(seed).random()
        assert np.random.random() == np.random.RandomState(seed).random()  # noqa: NPY002
    assert plans[0] == plans[1]


def test_the_type_that_holds_the_sizes_does_not_matter(layout):
    sizes = lengths(500)
    forms = [sizes.tolist(), tuple(sizes), sizes.astype(">u2"), sizes.astype(float), np.repeat(sizes, 2)[::2]]
    expected = batches_of(eb.plan(sizes, 2000, layout=layout, ranks=2))
    assert all(batches_of(eb.plan(form, 2000, layout=layout, ranks=2)) == expected for form in forms)


def test_size_does_not_trend_with_the_step_or_the_rank(layout):
    sizes = np.sort(lengths(100_000))
    steps = steps_of(eb.plan(sizes, 4096, layout=layout, ranks=4))
    means = np.array([[sizes[batch].mean() for batch in step] for step in steps])
    assert abs(np.corrcoef(np.arange(len(steps)), means.mean(axis=1))[0, 1]) < 4 / np.sqrt(len(steps))
    assert np.abs(means.mean(axis=0) - means.mean()).max() < 4 * means.std() / np.sqrt(len(steps))


def test_batch_mates_change_with_the_epoch_and_the_seed(layout):
    sizes = lengths(50_000)
    first = steps_of(eb.plan(sizes, 4096, layout=layout, ranks=8))
    for change in ({"epoch": 1}, {"seed": 1}):
        assert pairs_again(first, steps_of(eb.plan(sizes, 4096, layout=layout, ranks=8, **change)), len(sizes)) < 0.25


def test_seed_and_epoch_are_not_added(layout):
    one, other = (eb.plan(lengths(500), 2000, layout=layout, seed=seed, epoch=1 - seed) for seed in (0, 1))
    assert batches_of(one) != batches_of(other)


def test_the_short_tail_is_spread_out(layout):
    counts = [len(batch) for batch in batches_of(eb.plan([10] * 81, 100, layout=layout, ranks=4))]
    assert sorted(set(counts)) == [6, 7]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_within_budget_however_they_are_added(layout, dtype):
    sizes = np.random.default_rng(0).choice([0.1, 0.2, 0.3, 0.4], 400).astype(dtype)
    for budget in (0.6, 0.7, 0.9):
        for batch in batches_of(eb.plan(sizes, budget, layout=layout, max_samples=5)):
            assert all(float(sum(order)) <= budget for order in permutations(sizes[batch]))
            assert sum(sizes[batch].tolist()) <= budget
            assert layout == "packed" or float(len(batch) * sizes[batch].max()) <= budget


def test_a_tight_fit_is_within_budget_in_every_epoch(layout):
    sizes = np.random.default_rng(0).lognormal(7.4, 0.6, 3000).clip(30, 2048).astype(int)
    for epoch in range(60):
        plan = eb.plan(sizes, 4096, layout=layout, ranks=8, epoch=epoch)
        assert np.add.reduceat(sizes[plan.indices], plan.offsets[:-1]).max() <= 4096
