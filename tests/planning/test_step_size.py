"""`step_budget`, and the step that a training run keeps."""

import json
import math
import re

import numpy as np
import pytest

import evenbatch as eb
from evenbatch.planning._internal import Options, check_step_size, run_options, with_turns

from support.oracle import AWKWARD, batches_of, check, random_case

SIZES = np.random.default_rng(0).lognormal(5, 0.6, 50_000).clip(1, 1000).astype(int)


def step_sizes(plan, sizes=SIZES):
    return np.add.reduceat(sizes[plan.indices], plan.offsets[: -1 : plan.slots])


def suggested(error):
    return json.loads(re.search(r"[Pp]ass step_budget=(.*), the least", str(error))[1].replace("None", "null"))


@pytest.mark.parametrize(("ranks", "turns"), [(1, 128), (8, 16), (48, 3), (64, 2), (200, 1)])
def test_the_turns_are_the_fewest_that_keep_a_batch_within_the_budget(ranks, turns):
    assert eb.plan(SIZES, 8192, step_budget=2**20, layout="packed", ranks=ranks).slots == ranks * turns


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 8, 24, 63, 64])
def test_packed_steps_of_short_samples_are_nearly_the_step_budget_on_any_ranks(ranks):
    sizes = SIZES.clip(1, 400).repeat(2)
    steps = step_sizes(eb.plan(sizes, 8192, step_budget=150_000, layout="packed", ranks=ranks), sizes)
    assert len(steps) >= 100
    assert steps.mean() >= 0.98 * 150_000
    assert steps.max() <= 150_000


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("cases", [150, pytest.param(3000, marks=pytest.mark.long)])
def test_a_step_budget_is_kept_or_refused_with_one_that_works(layout, cases):
    rng, refused = np.random.default_rng(3), 0
    for _ in range(cases):
        sizes, budget, options = random_case(rng, rng.choice(list(AWKWARD)), layout)
        if budget is None:
            continue
        del options["accumulate"]
        batches = options["ranks"] * rng.choice([0.3, 0.9, 1, 1.2, 2, 4.5])
        step = [limit and limit * batches for limit in budget] if isinstance(budget, list) else budget * batches
        try:
            plan = eb.plan(sizes, budget, step_budget=step, **options)
        except ValueError as error:
            step, refused = suggested(error), refused + 1
            plan = eb.plan(sizes, budget, step_budget=step, **options)
        turns = plan.slots // options["ranks"]
        assert turns >= math.ceil(batches / options["ranks"] - 1e-9)
        check(plan, sizes, budget, step_budget=step, accumulate=turns, **options)
        assert len(eb.plan(sizes, budget, step_budget=step, **options | {"epoch": 9})) == len(plan)
    assert 0 < refused < cases / 2


def test_too_many_ranks_are_refused_and_the_least_step_lifts_the_mean_by_a_tenth():
    options = {"budget": 8192, "layout": "packed", "ranks": 64}
    with pytest.raises(ValueError, match="fewer ranks") as refusal:
        eb.plan(SIZES, step_budget=8192, **options)
    least = suggested(refusal.value)
    assert least < step_sizes(eb.plan(SIZES, step_budget=least, **options)).mean() <= 1.1 * least
    with pytest.raises(ValueError, match=f"step_budget={least},"):
        eb.plan(SIZES, step_budget=least - 1, **options)
    with pytest.raises(ValueError, match=f"step_budget={least},"):
        check_step_size(with_turns(Options(step_budget=8192, **options), None), SIZES)


@pytest.mark.parametrize(
    ("sizes", "options", "slots"),
    [
        (SIZES, {}, 4),
        (SIZES, {"ranks": 2}, 4),
        (SIZES, {"ranks": 3}, 6),
        (SIZES, {"ranks": 5}, 5),
        (SIZES, {"shuffle": False}, 1),
        (SIZES, {"fair": False}, 1),
        (SIZES, {"layout": "packed"}, 1),
        (np.full(999, 100), {}, 1),
        (SIZES[:3], {}, 2),
        (3000 + SIZES, {}, 1),
    ],
)
def test_a_shuffled_padded_step_gets_four_slots_where_the_sizes_allow(sizes, options, slots):
    plan = eb.plan(sizes, 8192, step_budget=8192, **options)
    assert (plan.slots, plan.stats().empty_slots) == (slots, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"step_budget": 64, "accumulate": 2}, ValueError, "Pass only one"),
        ({"step_budget": 0}, ValueError, "step_budget is 0"),
        ({"step_budget": "64"}, TypeError, "step_budget is '64'"),
        ({"step_budget": [64, 64]}, ValueError, "step_budget has 2 entries"),
        ({"step_budget": 1e300}, ValueError, "Lower step_budget"),
        ({"step_budget": 64, "budget": 2}, ValueError, "over the budget of 2 "),
    ],
)
def test_a_bad_step_budget_is_named(options, error, message):
    with pytest.raises(error, match=message):
        eb.plan([1, 2, 3], **{"budget": 8} | options)


def test_a_step_budget_needs_no_budget():
    plan = eb.plan(SIZES, step_budget=40_000, layout="packed", ranks=4)
    assert batches_of(plan) == batches_of(eb.plan(SIZES, 10_000, layout="packed", ranks=4))


def run(began=None, budget_found=False, **options):
    options, record = run_options({"ranks": 1, "accumulate": 1} | options, began, budget_found)
    return eb.plan(SIZES, **options), json.loads(json.dumps(record))


@pytest.mark.parametrize("limits", [{"budget": 8192}, {"max_samples": 32}, {"budget": 8192, "max_samples": 32}])
def test_a_run_on_one_rank_takes_fair_steps_of_the_same_size(limits):
    plan, plain = run(**limits)[0], eb.plan(SIZES, **limits)
    assert plan.slots == 4
    assert len(plan) == pytest.approx(len(plain), rel=0.06)
    assert plan.stats().unfairness < plain.stats().unfairness / 2


@pytest.mark.parametrize("options", [{"fair": False}, {"ranks": 2}, {"layout": "packed"}, {"accumulate": 4}])
def test_other_runs_take_the_steps_that_they_ask_for(options):
    assert batches_of(run(budget=8192, **options)[0]) == batches_of(eb.plan(SIZES, 8192, **options))


@pytest.mark.parametrize("fair", [True, False])
@pytest.mark.parametrize("slots", [2, 3])
def test_with_fair_given_a_run_takes_the_same_steps_on_any_split(fair, slots):
    one, many = (run(budget=8192, fair=fair, **{name: slots})[0] for name in ("accumulate", "ranks"))
    assert batches_of(one) == batches_of(many)


@pytest.mark.parametrize("limits", [{"budget": 4096, "layout": "packed"}, {"budget": [4096]}, {"max_samples": 48}])
def test_a_run_keeps_its_step_through_resumes_on_other_ranks(limits):
    first, record = run(ranks=8, **limits)
    for ranks in (2, 3, 16, 1, 8):
        plan, record = run(record, ranks=ranks, **limits)
        assert len(plan) == pytest.approx(len(first), rel=0.01 if "layout" in limits else 0.06)
    assert batches_of(plan) == batches_of(first)


def test_a_run_takes_a_new_step_when_the_user_changes_it():
    options = {"layout": "packed", "ranks": 2}
    first, record = run(budget=4096, layout="packed", ranks=8)
    for change in ({"budget": 2048}, {"budget": 4096, "accumulate": 2}, {"budget": 4096, "step_budget": 9000}):
        assert batches_of(run(record, **options, **change)[0]) == batches_of(eb.plan(SIZES, **options, **change))
    assert len(run(record, budget_found=True, budget=3000, **options)[0]) == pytest.approx(len(first), rel=0.01)


def test_a_budget_that_was_found_is_filled_four_times_a_step():
    plan, record = run(budget=4096, budget_found=True)
    assert batches_of(plan) == batches_of(eb.plan(SIZES, 4096, accumulate=4))
    assert len(run(record, budget=3000, budget_found=True, ranks=2)[0]) == pytest.approx(len(plan), rel=0.04)
    assert run(budget=4096, budget_found=True, layout="packed")[0].slots == 1


@pytest.mark.parametrize("began", [{}, {"ranks": 1, "accumulate": 1, "budget": 8192, "max_samples": None}])
def test_a_run_that_began_with_steps_of_one_batch_keeps_them(began):
    for _ in range(2):
        plan, began = run(began, budget=8192)
        assert batches_of(plan) == batches_of(eb.plan(SIZES, 8192))


def test_more_ranks_than_a_kept_step_has_samples_are_refused():
    with pytest.raises(ValueError, match="too few for 8 ranks"):
        run(run(max_samples=4)[1], max_samples=4, ranks=8)


@pytest.mark.parametrize("max_samples", [1, 8])
@pytest.mark.parametrize(("layout", "least"), [("packed", 0.93), ("padded", 0.75)])  # a few padded samples leave gaps
def test_a_step_keeps_its_size_on_any_ranks_when_max_samples_ends_the_batches(layout, least, max_samples):
    shares = []
    for ranks in (1, 3, 64):
        plan = eb.plan(SIZES, 8192, step_budget=2**16, layout=layout, ranks=ranks, max_samples=max_samples)
        assert np.diff(plan.offsets).max() <= max_samples
        shares.append(step_sizes(plan).mean() / 2**16)
    assert least <= min(shares) <= max(shares) <= 1.1 * min(*shares, 1)


@pytest.mark.parametrize("ranks", [1, 64])
def test_a_step_keeps_its_size_when_another_dimension_ends_the_batches(ranks):
    sizes = np.column_stack([SIZES, np.random.default_rng(1).integers(0, 500, len(SIZES))])
    plan = eb.plan(sizes, [8192, 2000], step_budget=[2**16, None], layout="packed", ranks=ranks)
    assert 0.93 <= step_sizes(plan).mean() / 2**16 <= 1


def test_max_samples_adds_no_turns_where_it_is_loose_or_the_samples_are_too_few():
    assert eb.plan(SIZES, 8192, step_budget=2**16, layout="packed", max_samples=100).slots == 8
    assert eb.plan(SIZES[:100], 8192, step_budget=2**16, layout="packed", max_samples=5).slots == 20


def test_a_stream_refuses_a_step_that_max_samples_would_shrink():
    options = {"size": int, "layout": "packed", "step_budget": 2**16, "window": 64}
    with pytest.raises(ValueError, match=r"would hold 1\d% of step_budget"):
        next(eb.Stream(SIZES, 8192, max_samples=8, **options).steps())
    step = next(eb.Stream(SIZES, 8192, max_samples=100, **options).steps())
    assert sum(map(sum, step.batches)) >= 0.98 * 2**16


def test_one_rank_is_not_told_to_use_fewer():
    with pytest.raises(ValueError, match=r"%\. Pass step_budget="):
        eb.plan(SIZES, 8192, step_budget=100)
