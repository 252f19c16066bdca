"""`step_budget` in each kind of sampler: like steps on any ranks, and a resume that keeps them."""

from itertools import islice

import numpy as np
import pytest

import evenbatch as eb

SIZES = np.random.default_rng(0).integers(1, 40, 12_000)
STEP = 2000


def build(kind, rank, ranks, sizes=SIZES, **options):
    options = {"budget": 512, "step_budget": STEP, "layout": "packed", "rank": rank, "ranks": ranks} | options
    if kind == "epoch":
        return eb.BatchSampler(sizes, **options)
    if kind == "mixture":
        return eb.MixtureSampler({"a": sizes[:900], "b": sizes[900:]}, steps=100, **options)
    return eb.Stream(range(rank, len(sizes), ranks), size=sizes.__getitem__, window=32, **options)


def steps_of(samplers, count):
    loops = [sampler.steps() if isinstance(sampler, eb.Stream) else sampler.steps(sampler) for sampler in samplers]
    return islice(zip(*loops, strict=False), count)


def batch_sizes(steps, sizes=SIZES):
    return np.array([[sizes[batch].sum() for step in parts for batch in step.batches] for parts in steps])


@pytest.mark.parametrize("kind", ["epoch", "mixture", "stream"])
@pytest.mark.parametrize(("ranks", "accumulate"), [(1, 4), (3, 2), (8, 1)])
def test_steps_hold_the_step_budget_on_any_ranks(kind, ranks, accumulate):
    samplers = [build(kind, rank, ranks) for rank in range(ranks)]
    sizes = batch_sizes(steps_of(samplers, 96))
    assert samplers[0].accumulate == accumulate and sizes.shape == (96, ranks * accumulate)
    assert sizes.max() <= STEP / (ranks * accumulate) and sizes.sum(axis=1).mean() >= 0.98 * STEP


@pytest.mark.parametrize("kind", ["epoch", "mixture"])
def test_a_resume_on_other_ranks_keeps_the_tokens_and_the_mean_of_the_targets(kind):
    before, after = [build(kind, rank, 8) for rank in range(8)], [build(kind, rank, 3) for rank in range(3)]
    first = list(steps_of(before, 40))
    for step, *_ in first:
        step.loss_scale(100, summed=True)
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
    rest = list(steps_of(after, 60))
    assert rest[0][0].loss_scale(141, summed=True) == pytest.approx(3 / 101)
    unbroken = batch_sizes(steps_of([build(kind, rank, 8) for rank in range(8)], 100)).sum()
    assert batch_sizes(first).sum() + batch_sizes(rest).sum() == pytest.approx(unbroken, rel=0.01)


@pytest.mark.parametrize("kind", ["epoch", "mixture", "stream"])
def test_a_sample_over_a_batchs_part_goes_alone_and_only_one_over_the_budget_is_dropped(kind):
    sizes = SIZES[:1500].copy()
    sizes[[5, 1005]], sizes[7] = 400, 600
    samplers = [build(kind, rank, 3, sizes, oversize="drop", empty="filler") for rank in range(3)]
    batches = [batch for parts in steps_of(samplers, 100) for step in parts for batch in step.batches]
    assert [5] in batches and not any(7 in batch for batch in batches)
    assert all(len(batch) == 1 or sizes[batch].sum() <= STEP / 6 for batch in batches)


@pytest.mark.parametrize("kind", ["epoch", "mixture", "stream"])
def test_a_step_that_is_too_small_for_the_ranks_is_refused_before_the_first(kind):
    with pytest.raises(ValueError, match="Use fewer ranks, or pass step_budget="):
        next(steps_of([build(kind, 0, 8, step_budget=80)], 1))
    with pytest.raises(ValueError, match="Pass only one"):
        build(kind, 0, 8, accumulate=2)


@pytest.mark.parametrize("kind", ["epoch", "mixture"])
def test_a_padded_step_has_four_batches_on_one_rank(kind):
    assert build(kind, 0, 1, layout="padded", budget=STEP).accumulate == 4
