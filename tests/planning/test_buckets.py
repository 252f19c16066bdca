"""Batches that hold one bucket only."""

import numpy as np
import pytest
import torch
from corpora import image_shapes
from measures import pairs_again, steps_of

import evenbatch as eb
from evenbatch.planning._internal import Options, plan_epoch, problem_of

from support.oracle import AWKWARD, batches_of, check, random_case

SHAPES = image_shapes()
AREAS = SHAPES.prod(axis=1)
BUCKETS = np.unique(SHAPES, axis=0, return_inverse=True)[1]


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("cases", [100, pytest.param(3000, marks=pytest.mark.long)])
def test_no_batch_mixes_buckets_and_the_other_guarantees_hold(layout, cases):
    rng = np.random.default_rng(4)
    for _ in range(cases):
        sizes, budget, options = random_case(rng, rng.choice(list(AWKWARD)), layout)
        buckets = rng.geometric(rng.choice([1, 0.7, 0.2, 0.02]), len(sizes))
        if len(sizes) and rng.random() < 0.3:  # each bucket has one size
            sizes = sizes[buckets % len(sizes)]
        options["buckets"] = buckets
        plan = eb.plan(sizes, budget, **options)
        check(plan, sizes, budget, **options)
        level = eb.plan(sizes, budget, **options | {"fair": False})
        assert len(plan) == len(level) == len(eb.plan(sizes, budget, **options | {"seed": 5, "epoch": 9}))
        if options["fair"] is None:
            assert plan.stats().step_efficiency >= level.stats().step_efficiency - 0.03
        else:
            merged = options | {"ranks": 1, "accumulate": plan.slots}
            assert batches_of(eb.plan(sizes, budget, **merged)) == batches_of(plan)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("megapixels", [4, 8, 32])
def test_images_are_level_and_each_bucket_is_spread_over_the_epoch(layout, ranks, megapixels):
    plan = eb.plan(AREAS, megapixels * 2**20, layout=layout, ranks=ranks, buckets=SHAPES)
    assert np.array_equal(np.sort(plan.indices), np.arange(len(AREAS)))
    of_batch = BUCKETS[plan.indices[plan.offsets[:-1]]]
    assert np.array_equal(BUCKETS[plan.indices], np.repeat(of_batch, np.diff(plan.offsets)))
    assert plan.stats().step_efficiency >= 0.95
    quarters = np.arange(len(of_batch)) // ranks * 4 // len(plan)
    for bucket in np.flatnonzero(np.bincount(of_batch) >= 4 * ranks):
        shares = np.bincount(quarters[of_batch == bucket], minlength=4) / (of_batch == bucket).sum()
        assert np.abs(shares - 0.25).max() < 0.12


def test_fair_steps_spread_even_the_small_buckets():
    plan = eb.plan(AREAS, 2**23, ranks=64, buckets=SHAPES, fair=True)
    of_batch = BUCKETS[plan.indices[plan.offsets[:-1]]].reshape(len(plan), 64)
    for bucket in range(40):
        by_step = (of_batch == bucket).sum(axis=1)
        assert np.ptp(by_step) <= 1
        assert np.ptp(np.cumsum(by_step - by_step.mean())) <= 5


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_sizes_that_vary_within_a_bucket_are_level_fair_and_shuffled(layout):
    sizes = np.random.default_rng(0).lognormal(5, 0.6, len(BUCKETS)).clip(1, 1000).astype(int)
    first, second = (eb.plan(sizes, 4096, layout=layout, ranks=8, buckets=BUCKETS % 3, epoch=epoch) for epoch in (0, 1))
    assert first.stats().step_efficiency >= 0.96
    assert first.stats().unfairness < 5
    assert pairs_again(steps_of(first), steps_of(second), len(sizes)) < 0.4


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_bucket_for_every_sample_gives_each_its_own_batch(layout):
    plan = eb.plan(AREAS, 2**23, layout=layout, ranks=8, buckets=range(len(AREAS)))
    assert np.array_equal(np.sort(plan.indices), np.arange(len(AREAS)))
    assert (np.diff(plan.offsets) == 1).all()


def test_the_type_of_the_labels_does_not_matter():
    shapes, buckets = SHAPES[:400], BUCKETS[:400]
    names = [f"{height}x{width}" for height, width in shapes]
    forms = [shapes.tolist(), list(shapes), list(map(torch.Size, shapes.tolist())), names, np.array(names), buckets / 2]
    forms += [torch.tensor(shapes), list(torch.tensor(shapes)), list(torch.tensor(buckets)), -buckets * 2**56]
    expected = batches_of(eb.plan(AREAS[:400], 2**23, buckets=shapes))
    assert all(batches_of(eb.plan(AREAS[:400], 2**23, buckets=form)) == expected for form in forms)


def test_the_rest_of_an_epoch_keeps_its_buckets():
    served = np.arange(len(AREAS)) % 3 == 0
    plan = plan_epoch(problem_of(AREAS, Options(budget=2**23, ranks=3), buckets=SHAPES), 0, served)
    assert np.array_equal(np.sort(plan.indices), np.flatnonzero(~served))
    assert all(np.ptp(BUCKETS[batch]) == 0 for batch in plan.batches())


@pytest.mark.parametrize(
    ("buckets", "error", "message"),
    [
        ("abc", TypeError, "buckets is a str"),
        (7, TypeError, "buckets is a int"),
        ([1, 2], ValueError, "2 labels, and sizes has 3"),
        ([1, float("nan"), 2], ValueError, r"buckets\[1\] is nan"),
        ([{}, {}, {}], TypeError, "cannot be compared"),
    ],
)
def test_bad_labels_are_named(buckets, error, message):
    with pytest.raises(error, match=message):
        eb.plan([1, 2, 3], 8, buckets=buckets)
