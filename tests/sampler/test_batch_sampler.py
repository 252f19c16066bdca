import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import evenbatch as eb

from support.oracle import batches_of

SIZES = np.random.default_rng(0).integers(1, 100, 600)


def loader_over(sampler, workers=0, **options):
    return DataLoader(range(len(SIZES)), batch_sampler=sampler, collate_fn=list, num_workers=workers, **options)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_slot_k_runs_on_rank_k_modulo_ranks(layout):
    options = {"layout": layout, "ranks": 3, "accumulate": 2, "seed": 5}
    plan = eb.plan(SIZES, 400, epoch=2, **options)
    for rank in range(3):
        sampler = eb.BatchSampler(SIZES, 400, rank=rank, **options)
        sampler.set_epoch(2)
        served = list(sampler)
        assert served == batches_of(plan)[rank::3] == batches_of(sampler.plan)[rank::3]
        assert len(sampler) == sampler.remaining == len(served) == 2 * len(plan)
        assert {type(index) for batch in served for index in batch} == {int}


def test_looking_at_a_batch_changes_nothing():
    sampler = eb.BatchSampler(SIZES, 400)
    first = next(iter(sampler))
    served = list(sampler)
    assert (served[0], served, sampler.epoch) == (first, batches_of(eb.plan(SIZES, 400)), 0)


def test_an_unshuffled_sampler_may_be_passed_over_again():
    sampler = eb.BatchSampler(SIZES, 400, shuffle=False)
    with warnings.catch_warnings(action="error"):
        assert list(sampler) == list(sampler)


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"workers": 2, "persistent_workers": True}])
def test_a_loader_serves_each_epochs_plan(options):
    sampler = eb.BatchSampler(SIZES, 400)
    loader = loader_over(sampler, **options)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert list(loader) == batches_of(eb.plan(SIZES, 400, epoch=epoch))
        assert len(loader) == len(sampler.plan)


def test_steps_count_what_was_handed_out_and_not_what_workers_drew():
    sampler, plain = (eb.BatchSampler(SIZES, 400, accumulate=3) for _ in range(2))
    expected = batches_of(sampler.plan)
    for done, step in enumerate(sampler.steps(loader_over(sampler, workers=2)), 1):
        assert (step.batches, step.real) == (expected[3 * done - 3 : 3 * done], [True] * 3)
        assert sampler.state_dict() == plain.state_dict(consumed=3 * done)
    assert done == len(sampler.plan)


def test_a_look_inside_steps_does_not_move_the_state():
    sampler = eb.BatchSampler(SIZES, 400)
    for done, _ in enumerate(sampler.steps(loader_over(sampler)), 1):
        next(iter(sampler))
        assert sampler.state_dict()["step"] == done


@pytest.mark.parametrize(("change", "word"), [(lambda batches: batches[::2], "fewer"), (lambda b: b * 2, "more")])
def test_steps_refuse_a_loader_with_other_batches(change, word):
    sampler = eb.BatchSampler(SIZES, 400)
    with pytest.raises(RuntimeError, match=f"{word} than.*accelerator.prepare"):
        list(sampler.steps(change(batches_of(sampler.plan))))


def test_steps_refuse_a_loader_that_reorders():
    sampler = eb.BatchSampler(SIZES, 400)
    with pytest.raises(ValueError, match="in_order"):
        next(sampler.steps(loader_over(sampler, in_order=False)))


def test_empty_slots_are_refused_with_the_remedies():
    with pytest.raises(ValueError, match=r'3 samples for 4 slots.*empty="filler".*fewer ranks'):
        eb.BatchSampler([5, 2, 7], 10, rank=0, ranks=2, accumulate=2)


def test_a_filler_is_the_smallest_sample_and_is_not_real():
    served = []
    for rank in range(3):
        sampler = eb.BatchSampler([5, 2, 7, 99], 10, rank=rank, ranks=3, accumulate=2, empty="filler", oversize="drop")
        (step,) = sampler.steps(sampler)
        served += zip(step.real, step.batches, strict=True)
    assert sorted(served) == [(False, [1])] * 3 + [(True, [0]), (True, [1]), (True, [2])]


def test_no_samples_give_no_batches():
    sampler = eb.BatchSampler([], 10)
    sampler.load_state_dict(sampler.state_dict())
    assert (len(sampler), list(sampler.steps(sampler))) == (0, [])


def test_sizes_may_be_a_tensor_and_the_sampler_may_be_pickled():
    sampler = eb.BatchSampler(torch.tensor(SIZES), 400)
    sampler.state_dict()
    assert list(pickle.loads(pickle.dumps(sampler))) == batches_of(eb.plan(SIZES, 400))


def test_the_launchers_variables_give_the_shard(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert list(eb.BatchSampler(SIZES, 400)) == batches_of(eb.plan(SIZES, 400, ranks=4))[2::4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "come together"),
        ({"ranks": 2}, "come together"),
        ({"rank": 2, "ranks": 2}, "from 0 to 1"),
        ({"rank": 0, "ranks": 2, "group": object()}, "either group"),
        ({"group": object()}, "init_process_group"),
        ({"empty": "skip"}, "empty is 'skip'"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        eb.BatchSampler(SIZES, 400, **options)


def test_no_batch_mixes_buckets_and_a_resume_on_other_ranks_serves_the_rest():
    sizes, shapes = np.arange(300) % 17 + 1, [(index % 3, index % 2) for index in range(300)]
    before = [eb.BatchSampler(sizes, 60, buckets=shapes, rank=rank, ranks=2) for rank in range(2)]
    after = eb.BatchSampler(sizes, 90, buckets=shapes)
    after.load_state_dict(before[0].state_dict(consumed=9))
    batches = [*list(before[0])[:9], *list(before[1])[:9], *after]
    assert sorted(np.concatenate(batches)) == list(range(300))
    assert {len({shapes[index] for index in batch}) for batch in batches} == {1}


def test_a_filler_is_no_empty_sample():
    samplers = [eb.BatchSampler([0, 7, 5], 8, rank=rank, ranks=4, empty="filler") for rank in range(4)]
    steps = [next(sampler.steps(sampler)) for sampler in samplers]
    assert [list(step.batches[0]) for step in steps if not step.real[0]] == [[2]]
