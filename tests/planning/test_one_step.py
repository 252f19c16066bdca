import math

import numpy as np
import pytest
from corpora import LONG_COST, ONE_STEP, step_sizes

import evenbatch as eb

from support.oracle import AWKWARD, check, random_case


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("equal_counts", [False, True])
@pytest.mark.parametrize("cases", [60, pytest.param(1500, marks=pytest.mark.long)])
def test_one_step_holds_every_sample_within_budget(layout, equal_counts, cases):
    rng = np.random.default_rng(2)
    for _ in range(cases):
        sizes, budget, options = random_case(rng, rng.choice(list(AWKWARD)), layout)
        options = {
            name: options[name] for name in ("layout", "ranks", "cost", "max_samples", "multiple_of", "oversize")
        }
        epoch, ranks = eb.plan(sizes, budget, shuffle=False, **options), options["ranks"]
        if equal_counts and len(epoch.indices) % ranks:
            with pytest.raises(ValueError, match=f"multiple of {ranks} samples"):
                eb.plan_step(sizes, budget, equal_counts=True, **options)
            options["ranks"] = ranks = math.gcd(len(epoch.indices), 12)
        step = eb.plan_step(sizes, budget, equal_counts=equal_counts, **options)
        assert len(step) == 1
        if len(step.indices):
            check(step, sizes, budget, accumulate=step.slots // ranks, **options)
        if equal_counts:
            assert len({sum(map(len, step.batches(rank))) for rank in range(ranks)}) == 1
        else:
            assert step.slots == max(len(epoch), 1) * ranks


@pytest.mark.parametrize(("name", "samples", "budget", "ranks"), ONE_STEP)
def test_rollouts_take_the_fewest_batches_and_the_ranks_are_level(request, name, samples, budget, ranks):
    if name == "openchat":
        request.getfixturevalue("data")
    sizes = step_sizes(name, samples)
    step = eb.plan_step(sizes, budget, layout="packed", ranks=ranks, cost=LONG_COST)
    assert step.slots // ranks == math.ceil(sizes.sum() / (budget * ranks))
    totals = [sum(LONG_COST(sizes[batch]).sum() for batch in step.batches(rank)) for rank in range(ranks)]
    assert np.mean(totals) / max(totals) >= 0.995
    assert step.stats().step_efficiency >= 0.98


@pytest.mark.parametrize("cases", [40, pytest.param(1500, marks=pytest.mark.long)])
def test_one_step_never_takes_more_batches_than_an_epoch(cases):
    rng = np.random.default_rng(5)
    for _ in range(cases):
        dimensions = rng.integers(2, 4)
        sizes = rng.integers(1, rng.choice([10, 300, 1000], dimensions), (rng.integers(50, 3000), dimensions))
        options = {"layout": rng.choice(["padded", "packed"], dimensions).tolist(), "ranks": int(rng.integers(1, 5))}
        budget = rng.choice([1000, 2000, 8000], dimensions).tolist()
        step = eb.plan_step(sizes, budget, **options)
        assert step.slots <= len(eb.plan(sizes, budget, **options)) * options["ranks"]


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("equal_counts", [False, True])
def test_the_batches_of_a_rank_are_the_fewest_that_a_pipeline_can_take(layout, equal_counts):
    rng = np.random.default_rng(6)
    for _ in range(20):
        sizes, options = rng.integers(1, 100, 2 * rng.integers(1, 60)), {"layout": layout, "ranks": 2}
        least, multiple = int(rng.integers(0, 30)), int(rng.integers(1, 6))
        fewest = eb.plan_step(sizes, 200, equal_counts=equal_counts, **options).slots // 2
        step = eb.plan_step(
            sizes, 200, equal_counts=equal_counts, min_batches=least, batches_multiple_of=multiple, **options
        )
        assert step.slots // 2 == math.ceil(max(fewest, least) / multiple) * multiple
        batches = list(step.batches())
        assert sorted(np.concatenate(batches)) == list(range(len(sizes)))
        assert sum(not len(batch) for batch in batches) == max(step.slots - len(sizes), 0)
        assert max(sizes[batch].sum() for batch in batches) <= 200


@pytest.mark.parametrize("options", [{"min_batches": -1}, {"batches_multiple_of": 0}, {"min_batches": 2**20}])
def test_an_impossible_number_of_batches_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        eb.plan_step([1, 2], 4, ranks=2, **options)


def test_equal_counts_are_level_too():
    sizes = step_sizes(16_384, 512)
    step = eb.plan_step(sizes, 20_480, layout="packed", ranks=8, cost=LONG_COST, equal_counts=True)
    totals = [sum(LONG_COST(sizes[batch]).sum() for batch in step.batches(rank)) for rank in range(8)]
    assert np.mean(totals) / max(totals) >= 0.995


def test_no_samples_give_each_rank_an_empty_batch():
    assert [len(batch) for batch in eb.plan_step([], 8, ranks=2).batches()] == [0, 0]


@pytest.mark.parametrize(("rank", "error"), [(2, ValueError), (-1, ValueError), (0.0, TypeError)])
def test_a_rank_that_the_plan_lacks_is_refused_at_the_call(rank, error):
    with pytest.raises(error, match="rank is"):
        eb.plan([1, 2], 4, ranks=2).batches(rank)
