import json
from itertools import islice

import numpy as np
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import evenbatch as eb
from evenbatch.sampler._internal import position_of, recent_targets

SIZES = np.random.default_rng(0).lognormal(3, 0.8, 3000).astype(int).clip(1, 128)
KINDS = {
    "epoch": lambda budget, **options: eb.BatchSampler(SIZES, budget, **options),
    "mixture": lambda budget, **options: eb.MixtureSampler({"a": SIZES}, budget, steps=150, **options),
    "stream": lambda budget, **options: eb.Stream(SIZES.tolist(), budget, size=int, **options),
}


def steps_of(sampler, loader=None):
    return sampler.steps() if isinstance(sampler, eb.Stream) else sampler.steps(loader or sampler)


def scales(steps, stop=None):
    """Each step's count of samples, and its scale."""
    counted = ((sum(map(len, step.batches)), step) for step in islice(steps, stop))
    return [(count, step.loss_scale(count)) for count, step in counted]


@pytest.mark.parametrize("kind", KINDS)
def test_the_scale_is_one_over_the_mean_of_the_last_hundred_steps(kind):
    counts, given = zip(*scales(steps_of(KINDS[kind](256)), 150), strict=True)
    assert given == pytest.approx([1 / np.mean(counts[:end][-100:]) for end in range(1, 151)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_has_the_scales_of_an_unbroken_run(kind):
    state, resumed = None, []
    for stop in (7, 0, 110, 20):
        sampler = KINDS[kind](256)
        if state:
            sampler.load_state_dict(json.loads(state))
        resumed += scales(steps_of(sampler), stop)
        state = json.dumps(sampler.state_dict())
    assert resumed == scales(steps_of(KINDS[kind](256)), 137)


@pytest.mark.parametrize("kind", ["epoch", "mixture"])
def test_the_mean_goes_on_when_other_ranks_share_the_same_step(kind):
    unbroken, before = scales(steps_of(KINDS[kind](256, accumulate=2)), 30), KINDS[kind](256, accumulate=2)
    scales(steps_of(before), 29)
    after = KINDS[kind](256, rank=1, ranks=2)
    after.load_state_dict(before.state_dict())
    assert next(steps_of(after)).loss_scale(unbroken[29][0], summed=True) == pytest.approx(2 * unbroken[29][1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", [{"budget": 1024}, {"accumulate": 4}, {"max_samples": 2}])
def test_the_mean_follows_a_change_in_the_size_of_a_step_at_once(kind, change):
    before, after = KINDS[kind](256), KINDS[kind](**{"budget": 256} | change)
    scales(steps_of(before), 50)
    after.load_state_dict(before.state_dict())
    counts, given = zip(*scales(steps_of(after), 5), strict=True)
    assert given[-1] == pytest.approx(1 / np.mean(counts))


def test_long_samples_get_their_own_share_of_the_weight():
    sampler, weights = eb.BatchSampler(SIZES, 256), np.zeros(len(SIZES))
    for step in sampler.steps(sampler):
        weights[step.batches[0]] = step.loss_scale(len(step.batches[0]))
    long = np.quantile(SIZES, 0.8) < SIZES
    assert weights[long].sum() / weights.sum() == pytest.approx(long.mean(), abs=0.01)


def test_a_step_enters_the_mean_once_and_not_at_all_with_no_targets():
    first, second, third = islice(steps_of(KINDS["epoch"](256)), 3)
    assert [first.loss_scale(10), first.loss_scale(10), second.loss_scale(0)] == [0.1, 0.1, 0]
    with pytest.raises(ValueError, match="once a step"):
        first.loss_scale(11)
    with pytest.raises(ValueError, match="add up to nan"):
        third.loss_scale(float("nan"))
    assert third.loss_scale(30) == 1 / 20


def test_ranks_that_cannot_add_up_their_targets_are_told_how_to():
    with pytest.raises(RuntimeError, match=r"group=.*summed=True"):
        next(steps_of(KINDS["epoch"](256, rank=0, ranks=2))).loss_scale(5)


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_recent_targets_are_refused(kind):
    sampler = KINDS[kind](256)
    scales(steps_of(sampler), 3)
    state = sampler.state_dict()
    for damaged in (None, {}, state["recent_targets"] | {"counts": [1.0]}):
        with pytest.raises(ValueError, match="damaged"):
            sampler.load_state_dict(state | {"recent_targets": damaged})


def test_a_position_that_was_taken_ahead_has_the_targets_of_when_it_is_saved():
    stream, resumed = KINDS["stream"](256), KINDS["stream"](256)
    position = position_of(stream)
    assert [recent_targets(stream).mean_with(7), recent_targets(stream).add(9)] == [7, 9]
    resumed.load_state_dict(position())
    assert recent_targets(resumed).mean == 9


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("kind", ["epoch", "mixture"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loaders_own_state_carries_the_mean(kind, workers):
    state, resumed = None, []
    for stop in (1, 9, 10):
        sampler = KINDS[kind](256, accumulate=2)
        loader = StatefulDataLoader(range(3000), batch_sampler=sampler, collate_fn=list, num_workers=workers)
        if state:
            loader.load_state_dict(state)
        resumed += scales(steps_of(sampler, loader), stop)
        state = loader.state_dict()
    assert resumed == scales(steps_of(KINDS[kind](256, accumulate=2)), 20)
