import logging
import pickle

import numpy as np
import pytest
from measures import pairs_again, steps_of

import evenbatch as eb

from support.oracle import batches_of, check

SIZES = np.random.default_rng(0).integers(10, 500, 5000)


def fewest_batches(sizes, fits):
    """Try every way to share the samples out."""

    def best(batches, left):
        if not left:
            return len(batches)
        joined = ([*batches[:at], [*batch, left[0]], *batches[at + 1 :]] for at, batch in enumerate([*batches, []]))
        return min(best(choice, left[1:]) for choice in joined if all(map(fits, choice)))

    return best([], sizes)


def test_an_unshuffled_padded_plan_has_the_fewest_batches_possible():
    rng = np.random.default_rng(0)
    for _ in range(150):
        sizes = rng.integers(0, 25, rng.integers(1, 8)).tolist()
        fewest = fewest_batches(sizes, lambda batch: len(batch) * max(batch) <= 40)
        assert len(eb.plan(sizes, 40, shuffle=False)) == fewest


def test_packing_is_within_one_row_of_the_fewest_possible():
    rng = np.random.default_rng(0)
    for _ in range(150):
        sizes = rng.integers(0, 25, rng.integers(1, 8)).tolist()
        assert 0 <= len(eb.pack(sizes, 40)) - fewest_batches(sizes, lambda batch: sum(batch) <= 40) <= 1


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_without_shuffle_the_plan_is_no_longer_and_never_changes(layout):
    plan = eb.plan(SIZES, 1024, layout=layout, shuffle=False)
    assert batches_of(eb.plan(SIZES, 1024, layout=layout, shuffle=False, seed=3, epoch=4)) == batches_of(plan)
    assert len(plan) <= len(eb.plan(SIZES, 1024, layout=layout))


def test_more_jitter_gives_more_varied_batches_and_more_padding():
    def measured(jitter):
        first, second = (eb.plan(SIZES, 4096, jitter=jitter, epoch=epoch) for epoch in (0, 1))
        return first.stats().padding, pairs_again(steps_of(first), steps_of(second), len(SIZES))

    padding, again = zip(*map(measured, (0, 0.02, 0.2)), strict=True)
    assert padding[0] < padding[1] < padding[2]
    assert again[0] > again[1] > again[2]


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_steps_are_level_in_the_cost_that_was_given(layout):
    cost = eb.Cost(per_sample=100, quadratic=1 / 100)
    plan = eb.plan(SIZES, 4096, layout=layout, ranks=8, cost=cost, fair=False)
    check(plan, SIZES, 4096, layout=layout, ranks=8, cost=cost)
    assert plan.stats().step_efficiency > 0.97


def test_dropped_samples_are_counted_and_logged(caplog):
    with caplog.at_level(logging.WARNING, "evenbatch"):
        plan = eb.plan([3, 50, 4, 60], 10, oversize="drop")
    assert (sorted(plan.indices), plan.stats().dropped) == ([0, 2], 2)
    assert "Dropped 2 of 4" in caplog.text


@pytest.mark.parametrize("ranks", [1, 8])
def test_two_correlated_dimensions_beat_grouping_on_either(ranks):
    rng = np.random.default_rng(0)
    seconds = rng.lognormal(1.8, 0.5, 30_000).clip(1, 30)
    sizes = np.column_stack([seconds, np.ceil(seconds * rng.lognormal(2.5, 0.25, len(seconds)))])
    budget, relative = (32 * sizes.mean(axis=0)).tolist(), sizes / sizes.mean(axis=0)

    def efficiency(plan):
        paid = np.array([len(batch) * relative[batch].max(axis=0).sum() for batch in batches_of(plan)])
        return relative.sum() / (ranks * paid.reshape(-1, ranks).max(axis=1).sum())

    both = eb.plan(sizes, budget, ranks=ranks, fair=False)
    check(both, sizes, budget, ranks=ranks)
    alone = [efficiency(eb.plan(sizes[:, axis], budget[axis], ranks=ranks, fair=False)) for axis in (0, 1)]
    assert efficiency(both) > max(alone) + 0.1


def test_a_plan_is_read_only_and_does_not_hold_the_callers_array():
    sizes = SIZES.copy()
    plan = eb.plan(sizes, 4096, ranks=2)
    stats = plan.stats()
    sizes[:] = 1
    for held in (plan, pickle.loads(pickle.dumps(plan))):
        assert held.stats() == stats
        for array in (held.indices, held.offsets, held.batch(0, 1)):
            assert array.dtype == np.int64
            assert not array.flags.writeable


@pytest.mark.parametrize(("step", "slot"), [(-1, 0), (0, 2), (1, 0)])
def test_a_batch_outside_the_plan_is_an_index_error(step, slot):
    with pytest.raises(IndexError, match="1 steps of 2 slots"):
        eb.plan([1, 2], 4, ranks=2).batch(step, slot)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1e12])
def test_any_unit_works(layout, scale):
    plan = eb.plan(SIZES * scale, 4096 * scale, layout=layout, ranks=4)
    check(plan, SIZES * scale, 4096 * scale, layout=layout, ranks=4)
    assert len(plan) <= len(eb.plan(SIZES, 4096, layout=layout, ranks=4)) + 1


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        ([1, float("nan")], {}, ValueError, r"sizes\[1\]: the size is nan.*Correct it"),
        ([1, 2, float("inf")], {}, ValueError, r"sizes\[2\]: the size is inf"),
        ([1, -2, -3], {}, ValueError, r"sizes\[1\]: the size is -2"),
        ([1, 10**30], {}, ValueError, r"sizes\[1\].*from 0 to 1e\+15"),
        ([1, 10**400], {}, ValueError, r"sizes\[1\]: the size is 1.000e\+400.*from 0 to 1e\+15"),
        (range(2**31), {}, ValueError, "limit of 2,147,483,647 samples"),
        (range(10**30), {}, ValueError, "limit of 2,147,483,647 samples"),
        ([1], {"budget": 10**400}, ValueError, r"budget is 1.000e\+400"),
        ([1], {"multiple_of": 10**400}, ValueError, r"multiple_of is 1.000e\+400"),
        ([1], {"fair": "yes"}, TypeError, "fair is 'yes'"),
        ([1, 11, 12], {}, ValueError, r'sizes\[1\].*over the budget of 10.*largest needs 12.*oversize="drop"'),
        ([1, 9], {"multiple_of": 4}, ValueError, r"sizes\[1\].*multiple of 4.*needs 12"),
        ([[1, 2], [3, 40]], {"budget": [10, 10]}, ValueError, r"sizes\[1\].*in dimension 1"),
        ([1, "2"], {}, TypeError, r"sizes\[1\] is '2'"),
        ([1, None], {}, TypeError, r"sizes\[1\] is None"),
        ([[1, 2], [3]], {}, ValueError, r"sizes\[1\].*not the samples"),
        (iter([1]), {}, TypeError, "sizes is a list_iterator"),
        (np.ones((2, 2, 2)), {}, ValueError, "sizes has shape"),
        (np.ones((2, 17)), {}, ValueError, "16 dimensions"),
        (np.broadcast_to(1, 2**31), {}, ValueError, "2,147,483,647 samples"),
        ([[1, 2]], {}, ValueError, "budget is 10, and sizes has 2 dimensions"),
        ([1], {"budget": None}, ValueError, "budget and max_samples"),
        ([1], {"budget": 0}, ValueError, "budget is 0"),
        ([1], {"budget": float("nan")}, ValueError, "budget is nan"),
        ([1], {"budget": "10"}, TypeError, "budget is '10'"),
        ([1], {"layout": "pad"}, ValueError, "layout is 'pad'. Pass 'padded' or 'packed'"),
        ([1], {"layout": ["padded"] * 2}, ValueError, "layout has 2 entries"),
        ([1], {"ranks": 0}, ValueError, "ranks is 0"),
        ([1], {"ranks": 2.0}, TypeError, "ranks is 2.0"),
        ([1], {"ranks": 2**20, "accumulate": 2}, ValueError, "limit is 1,048,576"),
        ([1], {"accumulate": True}, TypeError, "accumulate is True"),
        ([1], {"seed": None}, TypeError, "seed is None"),
        ([1], {"epoch": -1}, ValueError, "epoch is -1"),
        ([1], {"cost": len}, TypeError, "cost"),
        ([1], {"max_samples": 0}, ValueError, "max_samples is 0"),
        ([1], {"shuffle": "no"}, TypeError, "shuffle is 'no'"),
        ([1], {"jitter": -1}, ValueError, "jitter is -1"),
        ([1], {"multiple_of": 0}, ValueError, "multiple_of is 0"),
        ([1], {"oversize": "skip"}, ValueError, "oversize is 'skip'"),
    ],
)
def test_a_bad_argument_is_named(sizes, options, error, message):
    with pytest.raises(error, match=message):
        eb.plan(sizes, **{"budget": 10} | options)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), 10**400])
def test_a_bad_cost_is_named(value):
    with pytest.raises(ValueError, match="quadratic"):
        eb.Cost(quadratic=value)
