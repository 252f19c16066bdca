"""Plans with context_parallel, against an oracle that knows only the definitions."""

import pickle
from collections import defaultdict

import numpy as np
import pytest

import evenbatch as eb
from evenbatch.planning._internal import filler_of

COST = eb.Cost(quadratic=1 / 24576)


def long_tail(samples=200_000):
    return np.clip(np.random.default_rng(0).lognormal(7.5, 1.5, samples), 16, 131_072).astype(int)


def planned(sizes, budget, **options):
    return eb.plan(sizes, budget, **{"layout": "packed", "cost": COST, "context_parallel": "all"} | options)


def check(plan, sizes, budget, ranks, block, cost, kept=None):
    """Assert every guarantee, and the stats. Return the samples that are split."""
    sizes, split = np.asarray(sizes).tolist(), set()
    assert sorted(plan.indices.tolist()) == (list(range(len(sizes))) if kept is None else kept)
    costs, keys = [], 0
    for step in range(len(plan)):
        for first in range(0, plan.slots, block):
            slots = range(first, first + block)
            batches = [plan.batch(step, slot).tolist() for slot in slots]
            pieces = [plan.pieces(step, slot).tolist() for slot in slots]
            total = sum(sizes[sample] for batch in batches for sample in batch)
            assert total <= block * budget or sum(map(len, batches)) == 1
            by_sample = defaultdict(list)
            for rows in pieces:
                assert sum(stop - start for _, start, stop in rows) <= max(budget, -(-total // block))
                costs.append(sum(cost(stop) - (cost(start) if start else 0) for _, start, stop in rows))
                for sample in {row[0] for row in rows}:
                    spans = [row[1:] for row in rows if row[0] == sample]
                    keys += max(stop for _, stop in spans) - sum(stop - start for start, stop in spans)
                    by_sample[sample] += spans
            assert sorted(by_sample) == sorted(sample for batch in batches for sample in batch)
            for sample, spans in by_sample.items():
                starts, stops = zip(*sorted(spans), strict=True)
                assert [*starts, sizes[sample]] == [0, *stops]
                assert not sizes[sample] or all(start < stop for start, stop in spans)
            split_here = {sample for sample, spans in by_sample.items() if len(spans) > 1}
            if not split_here and all(batches):
                assert [[row[0] for row in rows] for rows in pieces] == batches
            split |= split_here
            check_fillers(plan, step, slots, batches, sizes, block * budget)
    stats, tokens = plan.stats(), sum(sizes[sample] for sample in plan.indices)
    time = ranks * sum(max(costs[turn : turn + ranks]) for turn in range(0, len(costs), ranks))
    assert stats.step_efficiency == pytest.approx(sum(costs) / time if time else 1)
    assert stats.keys_sent == pytest.approx(keys / max(tokens, 1))
    return split


def check_fillers(plan, step, slots, batches, sizes, room):
    """A filler has room, or else it is a copy, which needs none."""
    loaded = [sample for batch in batches for sample in batch]
    fillers = [filler_of(plan, step, slot) for slot, batch in zip(slots, batches, strict=True) if not batch]
    if fillers and loaded and fillers[0] not in loaded:
        assert sum(sizes[sample] for sample in loaded + fillers) <= room


def random_case(seed):
    rng = np.random.default_rng(seed)
    block, budget = int(rng.choice([2, 3, 4, 8])), int(rng.choice([1, 7, 64, 1000]))
    samples = int(rng.choice([1, 3, 20, 150]))
    sizes = [
        rng.lognormal(np.log(budget / 3), 1.4, samples),
        rng.uniform(0, block * budget + 1, samples),
        np.full(samples, rng.uniform(1, block * budget + 1)),
        rng.uniform(0, budget / 4 + 2, samples),
    ][seed % 4]
    costs = [
        eb.Cost(),
        eb.Cost(quadratic=2 / budget),
        eb.Cost(per_sample=9, quadratic=0.1),
        eb.Cost(linear=0, quadratic=1),
    ]
    cost = [*costs, eb.Cost(per_sample=1, linear=0)][rng.integers(5)]
    return np.minimum(sizes, block * budget).astype(int), budget, block * int(rng.integers(1, 4)), block, cost


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 500), marks=pytest.mark.long)])
def test_pieces_cover_each_sample_within_its_block_and_the_budget(seeds):
    for seed in seeds:
        sizes, budget, ranks, block, cost = random_case(seed)
        options = {"layout": "packed", "ranks": ranks, "cost": cost, "context_parallel": block}
        plans = [eb.plan(sizes, budget, accumulate=1 + seed % 3, epoch=epoch, **options) for epoch in (0, 1)]
        assert len(plans[0]) == len(plans[1])
        for plan in (plans[0], eb.plan_step(sizes, budget, **options)):
            check(plan, sizes, budget, ranks, block, cost)


@pytest.mark.parametrize(
    ("budget", "ranks", "most_keys"),
    [(131_072, 8, 0.6), (131_072, 64, 0.6), (131_072, 1024, 0.6), (32_768, 64, 3), (32_768, 1024, 3)],
)
def test_long_contexts_are_level_and_fair_at_once(budget, ranks, most_keys):
    sizes = long_tail()
    stats = planned(sizes, budget, ranks=ranks).stats()
    assert stats.step_efficiency >= 0.98 and stats.unfairness <= 1.5 and stats.keys_sent <= most_keys
    assert stats.fill >= 0.97 or stats.steps == -(-sizes.sum() // (budget * ranks))


def test_blocks_of_a_machine_are_level_too():
    assert planned(long_tail(), 32_768, ranks=64, context_parallel=8).stats().step_efficiency >= 0.96
    sizes = long_tail(3000)
    split = check(planned(sizes, 32_768, ranks=64, context_parallel=8), sizes, 32_768, 64, 8, COST)
    assert set(np.flatnonzero(sizes > 32_768)) <= split and len(split) < 0.2 * len(sizes)


@pytest.mark.parametrize(("ranks", "samples", "longest", "least"), [(8, 256, 65_536, 0.985), (64, 1024, 131_072, 0.97)])
def test_one_step_takes_the_fewest_turns(ranks, samples, longest, least):
    efficiencies = []
    for seed in range(3):
        sizes = np.clip(np.random.default_rng(seed).lognormal(np.log(2000), 1.3, samples), 1, longest).astype(int)
        plan = eb.plan_step(sizes, 8192, layout="packed", ranks=ranks, cost=COST, context_parallel="all")
        assert plan.slots == -(-sizes.sum() // (8192 * ranks)) * ranks
        efficiencies.append(plan.stats().step_efficiency)
    assert np.mean(efficiencies) >= least


def test_samples_that_need_no_splitting_get_the_plan_that_they_had():
    sizes = np.random.default_rng(0).integers(100, 2049, 6000)
    plan, plain = planned(sizes, 32_768, ranks=8), planned(sizes, 32_768, ranks=8, context_parallel=1)
    assert np.array_equal(plan.indices, plain.indices) and np.array_equal(plan.offsets, plain.offsets)
    assert not check(plan, sizes, 32_768, 8, 8, COST)
    assert plan.pieces(3, 5).tolist() == plain.pieces(3, 5).tolist() == [[at, 0, sizes[at]] for at in plan.batch(3, 5)]


def test_nothing_of_openchat_is_split(data):
    sizes = np.loadtxt(data / "sizes/openchat.txt.gz")
    for ranks in (8, 64):
        assert planned(sizes, 32_768, ranks=ranks).stats().keys_sent == 0


def test_samples_of_one_length_fill_their_blocks_with_no_room_left_for_fillers():
    plan = planned([4096] * 12, 1024, ranks=8)
    assert (len(plan), plan.stats().fill) == (6, 1) and plan.stats().step_efficiency > 0.98
    assert filler_of(plan, 0, 7) in plan.indices[:2]


def test_it_combines_with_the_other_options():
    sizes = np.minimum(long_tail(2000) // 64, 1000)
    check(planned(sizes, 300, ranks=4, multiple_of=64), sizes, 256, 4, 4, COST)
    stepped = planned(sizes, 300, ranks=4, step_budget=2000)
    assert stepped.slots == 8 and not check(stepped, sizes, 300, 4, 4, COST).isdisjoint(np.flatnonzero(sizes > 300))
    assert sizes.sum() / len(stepped) == pytest.approx(2000, rel=0.03)
    kept = np.flatnonzero(sizes <= 600).tolist()
    check(planned(sizes, 300, ranks=4, context_parallel=2, oversize="drop"), sizes, 300, 4, 2, COST, kept)
    check(planned(sizes, 300, ranks=4, context_parallel=2, oversize="alone", shuffle=False), sizes, 300, 4, 2, COST)
    assert np.array_equal(pickle.loads(pickle.dumps(stepped)).pieces(1, 2), stepped.pieces(1, 2))
    assert planned([], 300, ranks=4).stats().keys_sent == 0


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([5, 50], {"context_parallel": 1}, "share it, with context_parallel"),
        ([5, 50], {}, "over what 4 ranks can share with a budget of 10 .* a block of 5 ranks"),
        ([5], {"context_parallel": 3}, "divides the ranks"),
        ([5], {"context_parallel": 0}, "context_parallel"),
        ([5], {"context_parallel": "every"}, 'or "all"'),
        ([5], {"layout": "padded"}, 'layout="packed"'),
        ([5], {"max_samples": 4}, "no max_samples"),
        ([5.5], {}, "one whole size"),
        ([[5, 5]], {"budget": [10, 10]}, "one whole size"),
    ],
)
def test_what_cannot_be_split_is_refused(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        planned(sizes, **{"budget": 10, "ranks": 4} | options)


def test_equal_counts_are_refused():
    with pytest.raises(ValueError, match="equal_counts"):
        eb.plan_step([5] * 4, 10, layout="packed", ranks=4, context_parallel=2, equal_counts=True)


def test_a_step_of_no_samples_has_no_pieces():
    step = eb.plan_step([], 32, layout="packed", ranks=4, context_parallel=2)
    assert step.pieces(0, 3).shape == (0, 3) and step.stats().keys_sent == 0


@pytest.mark.parametrize("sizes", [[70, 0, 0, 60, 0], [70, 75, 71, 0]])
@pytest.mark.parametrize("accumulate", [1, 8])
def test_no_rank_loads_only_empty_samples(sizes, accumulate):
    for rank in range(2):
        sampler = eb.BatchSampler(
            sizes, 40, layout="packed", context_parallel=2, rank=rank, ranks=2, accumulate=accumulate
        )
        assert all(np.take(sizes, batch).any() for step in sampler.steps(sampler) for batch in step.batches)
    check(planned(sizes, 40, ranks=2), sizes, 40, 2, 2, COST)


@pytest.mark.parametrize(("layout", "options"), [("packed", "with context"), ("padded", '"packed" and context')])
def test_an_oversize_sample_is_told_of_both_remedies(layout, options):
    with pytest.raises(ValueError, match=f"Chunks.*{options}_parallel"):
        eb.plan([50], 32, layout=layout)
